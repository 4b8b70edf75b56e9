"""`Idempotency-Key` for Django's views, and Django REST framework's."""

import functools
import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.http import HttpResponse, RawPostDataException

from ridethrough.django.decorator import request_in, transactional
from ridethrough.engine.keyed import is_transactional
from ridethrough.errors import UsageError
from ridethrough.http import rules
from ridethrough.http.rules import Answer, Rules


def _signed_in_user(request: Any) -> object:
    return getattr(getattr(request, "user", None), "pk", None)


def idempotent(
    view: Any = None,
    *,
    scope: Callable[[Any], object] = _signed_in_user,
    required: bool = True,
    keep: float | timedelta = rules.DAY,
) -> Any:
    """Run the view at most once for each key and caller. It adds `@transactional` if that is not below it."""
    ours = Rules(required, keep)

    def decorate(view: Any) -> Callable[..., Any]:
        if hasattr(view, "cls"):  # REST framework signs the user in, and handles errors, inside this
            raise UsageError("Put @idempotent below @api_view, or on the view class's method.")
        view = view if is_transactional(view) else transactional(view)

        @functools.wraps(view)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            request = next(each for each in args if request_in(each))
            try:
                if (key := ours.key_in(request.method, request.headers.get(rules.HEADER))) is None:
                    return view(*args, **kwargs)
                identity = [request.method, request.get_full_path(), _content(request)]
                result = view.with_errand(ours.claim(key, scope(request), identity, _to_answer))(
                    *args, **kwargs
                )
            except rules.REFUSALS as refusal:
                result = rules.problem(refusal)
            return _from_answer(result) if isinstance(result, Answer) else result

        return wrapper

    return decorate if view is None else decorate(view)


def _content(request: Any) -> Any:
    is_rest = hasattr(request, "_request")
    if not rules.is_multipart(request.headers.get("Content-Type")) or not (
        is_rest or request.method == "POST"
    ):
        try:
            return request.body
        except RawPostDataException:  # REST framework has parsed the stream already
            return json.dumps(request.data, sort_keys=True, default=str)
    files = [(name, file.name, file) for name, uploads in request.FILES.lists() for file in uploads]
    return rules.form_content(request.POST.lists(), files)


def _to_answer(response: Any) -> Answer:
    if response.streaming:
        raise rules.streamed()
    if type(response).__module__ == "rest_framework.response":  # its renderer is chosen after the view
        from rest_framework.utils.encoders import JSONEncoder

        headers = [item for item in response.items() if item[0].lower() != "content-type"]
        return Answer(response.status_code, headers, data=json.dumps(response.data, cls=JSONEncoder))
    if hasattr(response, "render"):
        response.render()
    return Answer(response.status_code, list(response.items()), response.content)


def _from_answer(answer: Answer) -> Any:
    if answer.body is not None:
        return HttpResponse(answer.body, status=answer.status, headers=dict(answer.headers))
    from rest_framework.response import Response

    return Response(json.loads(answer.data), answer.status, headers=dict(answer.headers))
