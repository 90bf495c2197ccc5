"""Steps' values and children's data, as JSON and back."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints

import orjson
from msgspec import Raw

from fairlane.executor.handlers import Item, error_text
from fairlane.executor.payloads import LAZILY, Decoder, decode_any
from fairlane.runtime.tracing import current_traceparent
from fairlane.schemas.children import child_event
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.functions import Named, name_of, result_type
from fairlane.schemas.json_values import encode_value, to_json
from fairlane.schemas.limits import MAX_DATA_BYTES
from fairlane.schemas.steps import (
    CHILD_BYTES,
    MAX_CHANGE_BYTES,
    MAX_CHILDREN,
    MAX_NEW_CHILDREN,
    TOO_MANY_CHILDREN,
    Step,
    StepChange,
    StepKind,
)
from fairlane.schemas.typed_values import decoder_as

_by_code: dict[object, Decoder] = {}


def return_decoder(fn: Callable[..., Any]) -> Decoder:
    """Reads a value as the function's return type."""
    while isinstance(fn, partial):
        fn = fn.func
    fn = inspect.unwrap(fn) if hasattr(fn, "__wrapped__") else fn
    code = getattr(fn, "__code__", None)
    if decode := _by_code.get(code):
        return decode
    decode = decoder_as(return_type(fn))
    # Closures share their code, and each may name a type of its own.
    if code and (decode is decode_any or "<locals>" not in code.co_qualname):
        _by_code[code] = decode
    return decode


def return_type(fn: Callable[..., Any]) -> Any:
    try:
        annotation = inspect.signature(fn, **LAZILY).return_annotation
    except ValueError:  # a built-in
        return None
    if annotation is inspect.Signature.empty or isinstance(fn, type):
        return None
    module = sys.modules.get(getattr(fn, "__module__", ""))
    names = getattr(fn, "__globals__", vars(module) if module else {})
    holder = SimpleNamespace(__annotations__={"return": annotation})
    try:
        hint = get_type_hints(holder, names, include_extras=True)["return"]
    except Exception as error:
        raise InvalidInput(
            f"cannot evaluate the return type `{annotation}` ({error}); define its types at the "
            "top level of the module"
        ) from None
    return get_args(hint)[-1] if get_origin(hint) in (Awaitable, Coroutine) else hint


class Children:
    """Makes the requests of one `call` or `map`."""

    def __init__(
        self,
        item: Item,
        name: str,
        kind: StepKind,
        function: Named,
        datas: list[Any],
        options: Mapping[str, Any],
    ) -> None:
        self.decode = decoder_as(result_type(function))
        self._item = item
        self._name, self._kind, self._function = name, kind, name_of(function)
        self._datas = datas
        self._options = {"traceparent": current_traceparent(), **options}
        self._texts: list[Raw] | None = None

    def ask(self, last: Step | None) -> StepChange:
        name, kind, size = self._name, self._kind, len(self._datas)
        if last and 0 < last.created == last.size:
            return StepChange(name, kind, last)
        try:
            options, texts = self._checked(last)
        except Exception as error:  # a model's own serializer may raise anything
            text = error_text(str(error) if isinstance(error, InvalidInput) else error)
            return StepChange(name, kind, last, error=text)
        some = texts[last.created if last else 0 :][:MAX_NEW_CHILDREN]
        sizes = accumulate(len(each) + CHILD_BYTES for each in some)
        some = some[: max(1, sum(each <= MAX_CHANGE_BYTES for each in sizes))]
        return StepChange(
            name, kind, last, function=self._function, size=size, datas=some, options=options
        )

    def _checked(self, last: Step | None) -> tuple[dict[str, Any], list[Raw]]:
        """All before the first is enqueued."""
        if len(self._datas) > MAX_CHILDREN:
            raise InvalidInput(TOO_MANY_CHILDREN)
        if last and last.created and last.size != len(self._datas):
            raise InvalidInput(
                f"it had {last.size} children, and now has {len(self._datas)}; "
                "make their data in a step"
            )
        given = {name: each for name, each in self._options.items() if each is not None}
        options = orjson.loads(orjson.dumps(to_json(given, "", 0)))
        child_event(self._item.account, self._item.env, self._function, options)
        if self._texts is None:
            self._texts = [Raw(encode_value("data", x, MAX_DATA_BYTES)) for x in self._datas]
        return options, self._texts
