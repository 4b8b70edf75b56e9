"""The same requests against each framework. A view orders `item`, and can be held or made to fail."""

import asyncio
import threading
import types

import fastapi
import flask
import httpx
import pydantic
import pytest
from apps import DjangoApp
from django.core.handlers.wsgi import WSGIHandler
from django.http import JsonResponse
from django.test import override_settings
from django.urls import path
from fastapi.testclient import TestClient
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from support import BRIEF, INSERT, in_thread, items

import ridethrough.django
from ridethrough import AsyncDatabase, Database, UsageError
from ridethrough.http import flask as for_flask
from ridethrough.http import starlette as for_starlette

hold = types.SimpleNamespace(entered=threading.Event(), leave=threading.Event())


def caller(request):
    return request.headers.get("User") != "anonymous" and request.headers.get("User")


def behave(item):
    if item == "held":
        hold.entered.set()
        hold.leave.wait(60)
    if item == "broken":
        raise KeyError


class Purchase(pydantic.BaseModel):
    item: str


class Placed(pydantic.BaseModel):
    id: int


def with_fastapi(url):
    app, db = fastapi.FastAPI(), Database(url, policy=BRIEF)

    @app.post("/orders", status_code=201, response_model=Placed)
    @for_starlette.idempotent(scope=caller)
    @db.transactional
    def view(tx, purchase: Purchase, response: fastapi.Response):
        behave(purchase.item)
        response.set_cookie("session", "secret")
        response.headers["Location"] = "/here"
        return {"id": tx.fetch_value(INSERT, (purchase.item,)), "hidden": True}

    with db:
        yield TestClient(app, raise_server_exceptions=False)


def with_starlette(url):
    db = AsyncDatabase(url, policy=BRIEF)

    @for_starlette.idempotent(scope=caller)
    @db.transactional
    async def view(tx, request):
        behave(item := (await request.json())["item"])
        response = JSONResponse({"id": await tx.fetch_value(INSERT, (item,))}, 201, {"Location": "/here"})
        response.set_cookie("session", "secret")
        return response

    yield TestClient(
        Starlette(routes=[Route("/orders", view, methods=["POST"])]), raise_server_exceptions=False
    )
    asyncio.run(db.close())


def with_flask(url):
    app, db = flask.Flask(__name__), Database(url, policy=BRIEF)

    @app.post("/orders")
    @for_flask.idempotent(scope=caller)
    @db.transactional
    def view(tx):
        request = flask.request
        behave(item := request.files["item"].read().decode() if request.files else request.json["item"])
        return (
            {"id": tx.fetch_value(INSERT, (item,))},
            201,
            {"Location": "/here", "Set-Cookie": "session=secret"},
        )

    with db:
        yield httpx.Client(transport=httpx.WSGITransport(app), base_url="http://test")


def with_django(url, rest=False):
    import json

    app = DjangoApp(url, policy=BRIEF)

    @ridethrough.django.idempotent(scope=caller)
    @ridethrough.django.transactional(using=app.alias)
    def view(request):
        uploaded = request.FILES and request.FILES["item"].read().decode()
        behave(item := uploaded or (request.data if rest else json.loads(request.body))["item"])
        placed = {"id": app.sql(INSERT % f"'{item}'")[0][0]}
        response = (Response if rest else JsonResponse)(placed, status=201, headers={"Location": "/here"})
        response.set_cookie("session", "secret")
        return response

    bare = {"DEFAULT_AUTHENTICATION_CLASSES": [], "UNAUTHENTICATED_USER": None}
    urls = types.ModuleType("urls")
    with override_settings(ROOT_URLCONF=urls, REST_FRAMEWORK=bare):
        from rest_framework.decorators import api_view
        from rest_framework.response import Response

        urls.urlpatterns = [path("orders", api_view(["POST"])(view) if rest else view)]
        yield httpx.Client(transport=httpx.WSGITransport(WSGIHandler()), base_url="http://test")
    app.close()


SERVERS = {
    "fastapi": with_fastapi,
    "starlette": with_starlette,
    "flask": with_flask,
    "django": with_django,
    "rest framework": lambda url: with_django(url, rest=True),
}


@pytest.fixture(params=SERVERS)
def client(request, url):
    yield from SERVERS[request.param](url)


def post(client, key, item="tea", user="ada", **options):
    headers = {
        name: value for name, value in {"Idempotency-Key": key, "User": user}.items() if value is not None
    }
    return client.post("/orders", headers=headers, **options or {"json": {"item": item}})


def assert_problem(response, status):
    assert (response.status_code, response.headers["Content-Type"]) == (status, "application/problem+json")
    assert response.json()["status"] == status


def test_a_replay_is_the_first_response_without_its_cookie(client, direct, relay):
    fault = relay.drop_reply_to("COMMIT")
    first, again = post(client, '"a-1"'), post(client, "a-1")
    assert (first.status_code, first.json(), fault.times_fired) == (201, {"id": 1}, 1)
    assert (again.status_code, again.content, again.headers["Location"]) == (201, first.content, "/here")
    assert again.headers["Content-Type"] == first.headers["Content-Type"]
    assert ("set-cookie" in first.headers, "idempotent-replayed" in first.headers) == (True, False)
    assert ("set-cookie" in again.headers, again.headers["Idempotent-Replayed"]) == (False, "true")
    assert items(direct) == ["tea"]


def test_a_missing_or_malformed_key(client, direct):
    for key in (None, "", '""', '"open', "two words", "a, b", "x" * 256):
        assert_problem(post(client, key), 400)
    assert post(client, r'"two words, \"quoted\""').status_code == 201


def test_one_callers_key_is_nothing_to_another(client, direct):
    assert post(client, "1").json() != post(client, "1", user="bob").json()
    assert_problem(post(client, "1", "cake"), 422)
    assert post(client, "1", user="anonymous").status_code == 500
    assert post(client, "1", user=None).status_code == 500
    assert items(direct) == ["tea"] * 2


def test_a_request_in_flight_and_one_that_failed(client, direct):
    hold.entered.clear()
    hold.leave.clear()
    first = in_thread(post, client, "1", "held")
    hold.entered.wait(60)
    assert_problem(post(client, "1", "held"), 409)
    hold.leave.set()
    assert first.result().status_code == 201
    assert post(client, "2", "broken").status_code == 500
    assert post(client, "2").status_code == 201


def test_an_unknown_commit_is_a_503_and_the_resend_settles_it(client, direct, relay):
    relay.drop_reply_to("COMMIT")
    outage = relay.drop_request("SELECT ridethrough.seal", times=float("inf"))
    assert_problem(response := post(client, "1"), 503)
    assert response.headers["Retry-After"] == "1" and "127.0.0.1" not in response.text
    outage.release()
    assert (post(client, "1").json(), items(direct)) == ({"id": 1}, ["tea"])


@pytest.mark.parametrize("client", ["flask", "django", "rest framework"], indirect=True)
def test_an_upload_is_the_same_request_under_another_boundary(client, direct, relay):
    fault = relay.drop_request("COMMIT")
    first, again = (post(client, "1", files={"item": b"uploaded"}) for _ in range(2))
    assert (again.json(), fault.times_fired, items(direct)) == (first.json(), 1, ["uploaded"])
    assert_problem(post(client, "1", files={"item": b"another"}), 422)


def test_a_decorator_in_between_is_never_passed_by(url):
    import functools

    view = Database(url).transactional(lambda tx: "")
    guarded = functools.wraps(view)(lambda: flask.abort(403))
    with pytest.raises(UsageError, match="directly above"):
        for_flask.idempotent(scope=caller)(guarded)


@pytest.mark.parametrize(
    "read", [lambda request: request.get_data(), lambda request: request.stream.read()], ids=range(2)
)
def test_flasks_raw_body_is_whole_on_every_attempt(url, direct, relay, read):
    app, fault = flask.Flask(__name__), relay.drop_request("COMMIT")
    with Database(url) as db:
        view = db.transactional(lambda tx: str(tx.fetch_value(INSERT, (read(flask.request).decode(),))))
        app.post("/")(for_flask.idempotent(scope=lambda request: 1)(view))
        app.test_client().post("/", data={"a": "1"}, headers={"Idempotency-Key": "1"})
    assert (fault.times_fired, items(direct)) == (1, ["a=1"])


def test_fastapi_drops_the_tasks_and_cookies_of_an_attempt_that_was_rolled_back(url, direct, relay):
    app, db, ran, fault = fastapi.FastAPI(), Database(url), [], relay.drop_request("COMMIT")

    @app.post("/")
    @for_starlette.idempotent(scope=lambda request: 1)
    @db.transactional
    def view(tx, tasks: fastapi.BackgroundTasks, response: fastapi.Response, item: str = fastapi.Form()):
        tasks.add_task(ran.append, tx.fetch_value(INSERT, (item,)))
        response.set_cookie("a", "b")

    with db:
        response = TestClient(app).post("/", data={"item": "tea"}, headers={"Idempotency-Key": "1"})
    assert (fault.times_fired, ran, len(response.headers.get_list("set-cookie"))) == (1, [2], 1)
