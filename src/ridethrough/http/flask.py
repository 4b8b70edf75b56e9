"""`Idempotency-Key` for Flask."""

import functools
import io
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from flask import Response, make_response, request

from ridethrough.http import rules
from ridethrough.http.rules import Answer, Rules


def idempotent(
    *, scope: Callable[[Any], object], required: bool = True, keep: float | timedelta = rules.DAY
) -> Callable[[Any], Callable[..., Any]]:
    """Above `@transactional`. `scope(request)` returns the caller's id."""
    ours = Rules(required, keep)

    def decorate(view: Any) -> Callable[..., Any]:
        rules.require_transactional(view)

        @functools.wraps(view)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            made: list[Response] = []

            def to_answer(result: Any) -> Answer:
                made.append(response := make_response(result))
                if response.is_streamed:
                    raise rules.streamed()
                return Answer(response.status_code, list(response.headers), response.get_data())

            try:
                if (key := ours.key_in(request.method, request.headers.get(rules.HEADER))) is None:
                    return view(*args, **kwargs)
                identity = [request.method, request.full_path, _content()]
                claim = ours.claim(key, scope(request), identity, to_answer, rewind=_rewind)
                result = view.with_errand(claim)(*args, **kwargs)
            except rules.REFUSALS as refusal:
                result = rules.problem(refusal)
            return (
                Response(result.body, result.status, result.headers)
                if isinstance(result, Answer)
                else made[-1]
            )

        return wrapper

    return decorate


def _content() -> Any:
    if not rules.is_multipart(request.content_type):
        return request.get_data()
    files = [(name, file.filename, file.stream) for name, file in request.files.items(multi=True)]
    return rules.form_content(request.form.items(multi=True), files)


def _rewind() -> None:
    if not rules.is_multipart(request.content_type):
        request.stream = io.BytesIO(request.get_data())
    for _, file in request.files.items(multi=True):
        file.stream.seek(0)
