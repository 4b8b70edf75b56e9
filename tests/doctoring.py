"""Running the upkeep commands as a user does."""

import json

from typer.testing import CliRunner

from ridethrough.cli.commands import app


def command(*arguments, **options):
    return CliRunner().invoke(app, [str(each) for each in arguments], catch_exceptions=False, **options)


class Doctor:
    """One run of `ridethrough doctor --json`."""

    def __init__(self, url, *options):
        result = command("doctor", url, "--json", *options)
        self.exit_code, self.text = result.exit_code, result.stdout
        self.report = json.loads(result.stdout)
        self.hosts, self.outlook = self.report["hosts"], self.report["outlook"]
        self.found = {each["code"]: each["level"] for each in self.report["findings"]}
        self.passed = {each["code"] for each in self.report["passed"]}
        assert all(each["remedy"] for each in self.report["findings"])

    def __getitem__(self, code):
        return next(each for each in self.report["findings"] if each["code"] == code)

    def __repr__(self):
        return self.text

    @property
    def roles(self):
        return [host["role"] for host in self.hosts]
