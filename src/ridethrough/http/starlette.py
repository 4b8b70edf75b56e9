"""`Idempotency-Key` for FastAPI and Starlette."""

import contextlib
import functools
import inspect
import typing
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from starlette.background import BackgroundTasks
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import Response

from ridethrough.http import rules
from ridethrough.http.rules import Answer, Rules

_INJECTED = {Request: "ridethrough_request", Response: "ridethrough_response"}


def idempotent(
    *, scope: Callable[[Request], object], required: bool = True, keep: float | timedelta = rules.DAY
) -> Callable[[Any], Callable[..., Any]]:
    """Above `@transactional`. `scope(request)` returns the caller's id, and may be async."""
    ours = Rules(required, keep)

    def decorate(view: Any) -> Callable[..., Any]:
        rules.require_transactional(view)

        async def call(function: Any, *args: Any, **kwargs: Any) -> Any:
            if inspect.iscoroutinefunction(view):
                return await function(*args, **kwargs)
            return await run_in_threadpool(functools.partial(function, *args, **kwargs))

        @functools.wraps(view)
        async def wrapper(*args: Any, **kwargs: Any) -> Any:
            given = [*args, *kwargs.values()]
            request = next(each for each in given if isinstance(each, Request))
            # FastAPI copies this one's status and headers to the response that it makes from a plain value.
            draft = next((each for each in given if isinstance(each, Response)), Response())
            kwargs = {name: value for name, value in kwargs.items() if name not in _INJECTED.values()}
            try:
                header = ", ".join(values) if (values := request.headers.getlist(rules.HEADER)) else None
                if (key := ours.key_in(request.method, header)) is None:
                    return await call(view, *args, **kwargs)
                caller = scope(request)
                caller = await caller if inspect.isawaitable(caller) else caller
                content, uploads = await _content(request)
                identity = [request.method, request.url.path, request.url.query, content]
                claim = ours.claim(
                    key,
                    caller,
                    identity,
                    functools.partial(_to_answer, draft),
                    _rewinder(uploads, draft, given),
                )
                result = await call(view.with_errand(claim), *args, **kwargs)
            except rules.REFUSALS as refusal:
                result = rules.problem(refusal)
            return _from_answer(draft, result) if isinstance(result, Answer) else result

        wrapper.__signature__ = _asking_for_request(view)  # type: ignore[attr-defined]
        return wrapper

    return decorate


def _asking_for_request(view: Any) -> inspect.Signature:
    """FastAPI reads this. It fills only one parameter of each of these types."""
    signature = inspect.signature(view)
    parameters = list(signature.parameters.values())
    for kind, name in _INJECTED.items():
        written = [typing.get_args(p.annotation)[:1] or (p.annotation,) for p in parameters]
        if not any(each is kind or str(each).rpartition(".")[2] == kind.__name__ for (each,) in written):
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=kind))
    return signature.replace(parameters=sorted(parameters, key=lambda parameter: parameter.kind))


async def _content(request: Request) -> tuple[Any, list[UploadFile]]:
    if not rules.is_multipart(request.headers.get("content-type")):
        with contextlib.suppress(RuntimeError):  # FastAPI has read it as a form
            return await request.body(), []
    items = (await request.form()).multi_items()
    uploads = [(name, value) for name, value in items if isinstance(value, UploadFile)]
    fields = [(name, value) for name, value in items if isinstance(value, str)]
    files = [(name, upload.filename, upload.file) for name, upload in uploads]
    return await run_in_threadpool(rules.form_content, fields, files), [upload for _, upload in uploads]


def _rewinder(uploads: list[UploadFile], draft: Response, given: list[Any]) -> Callable[[], None]:
    """An attempt that was rolled back must leave no header, cookie or background task."""
    lists: list[Any] = [
        draft.raw_headers,
        *(each.tasks for each in given if isinstance(each, BackgroundTasks)),
    ]
    contents = [list(each) for each in lists]

    def rewind() -> None:
        for upload in uploads:
            upload.file.seek(0)
        for each, content in zip(lists, contents, strict=True):
            each[:] = content

    return rewind


def _to_answer(draft: Response, result: Any) -> Answer:
    if not isinstance(result, Response):
        from fastapi.encoders import jsonable_encoder

        return Answer(draft.status_code, draft.headers.items(), data=jsonable_encoder(result))
    if not hasattr(result, "body"):
        raise rules.streamed()
    return Answer(result.status_code, result.headers.items(), bytes(result.body))


def _from_answer(draft: Response, answer: Answer) -> Any:
    response = draft if answer.body is None else Response(answer.body)
    response.status_code = answer.status  # type: ignore[assignment]
    for name in {name for name, _ in answer.headers}:
        del response.headers[name]
    for name, value in answer.headers:
        response.headers.append(name, value)
    return answer.data if answer.body is None else response
