"""Models that wrap another.

A batch, a fallback and a recording each answer in place of the wrapped model's `complete`. None of them may bypass the
wrapper's own `complete`, which may be what hides a secret. So that runs as ever, and its inner call is redirected.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

from subflows.models.client.names import ModelNames, as_model
from subflows.models.pricing.prices import Price
from subflows.models.protocol import Model, ModelInfo, Reply, Request, Resources
from subflows.models.traits import DerivesTraits, ModelTraits

Send = Callable[[Request], Awaitable[Reply]]

# By a wrapper's id. It is not on the request, since a wrapper may make a new one.
_redirects: ContextVar[Mapping[int, Send]] = ContextVar("redirects", default=MappingProxyType({}))


class WrapperModel(DerivesTraits):
    """The base for a model that wraps `model`, which is a model or its name. It passes on all that it doesn't override.

    Override `complete`, and call `await super().complete(request)` in it. It also sees the requests that go into a
    batch, or to one of the wrapped model's fallbacks.
    """

    def __init__(self, model: str | Model) -> None:
        self._wrapped = as_model(model)

    async def complete(self, request: Request) -> Reply:
        """Send `request` to the wrapped model."""
        redirects = dict(_redirects.get())
        send = redirects.pop(id(self), None)
        if send is None:
            return await self._wrapped.complete(request)
        return await _send_with(redirects, send, request)  # without its own, which a task started there would keep

    def __getattr__(self, name: str) -> Any:
        if name == "_wrapped":
            raise AttributeError(f"{type(self).__name__}.__init__ must call super().__init__(model).")
        return getattr(self._wrapped, name)

    def _derive_traits(self, stated: ModelTraits) -> ModelTraits:
        inner = ModelTraits.of(self._wrapped)
        traits = replace(stated, answered_by=inner.answered_by, own_server=inner.own_server)
        if type(self) is WrapperModel:
            traits = replace(traits, config=inner.config)
        if type(self).complete is not WrapperModel.complete:  # its name alone would lead past it
            traits = replace(traits, answered_by=(self, *inner.answered_by), own_server=not inner.stands_in)
        if stated.name != inner.name:
            traits = replace(traits, identity=[stated.name, inner.identity], own_server=not inner.stands_in)
        elif not _overrides(self, "identity"):
            traits = replace(traits, identity=inner.identity)
        if inner.play_back is not None:
            traits = replace(traits, play_back=partial(_play_back, self, inner.play_back))
        if _overrides(self, "price") and (price := Price.of(self.price)) is not None:
            return replace(traits, price=price, info=partial(_info_at, price, inner), overrides_cost=True)
        return replace(traits, price=inner.price, info=inner.info, overrides_cost=inner.overrides_cost)


class _WrappedFallback(WrapperModel):
    """One of a wrapped model's fallbacks, in that model's place inside the wrapper."""

    def __init__(self, fallback: Model, wrapper: WrapperModel) -> None:
        super().__init__(fallback)
        self._wrapper = wrapper

    async def complete(self, request: Request) -> Reply:
        return await _redirect(self._wrapper, super().complete, self._wrapper.complete, request)


def complete_with(model: Model, request: Request, send: Send) -> Awaitable[Reply]:
    """Pass `request` through the wrappers that `model` consists of, if any, and then to `send`."""
    if not isinstance(model, WrapperModel):
        return send(request)
    innermost = model
    while isinstance(inner := _inner(innermost), WrapperModel):
        innermost = inner
    return _redirect(innermost, send, model.complete, request)


def fallbacks_of(model: Model, names: ModelNames) -> list[Model]:
    """Those that a wrapper states itself are tried in place of the wrapper, and those that it passes on inside it."""
    if isinstance(model, WrapperModel) and not _overrides(model, "fallbacks"):
        return [_WrappedFallback(fallback, model) for fallback in fallbacks_of(_inner(model), names)]
    return [names.resolve(fallback)[0].model for fallback in ModelTraits.of(model).fallbacks]


def _inner(wrapper: WrapperModel) -> Model:
    return wrapper._wrapped  # noqa: SLF001  # not public, since calling it directly would miss a redirect


def _overrides(wrapper: WrapperModel, attribute: str) -> bool:
    return attribute in vars(wrapper) or hasattr(type(wrapper), attribute)


def _redirect(wrapper: WrapperModel, send: Send, complete: Send, request: Request) -> Awaitable[Reply]:
    return _send_with({**_redirects.get(), id(wrapper): send}, complete, request)


async def _send_with(redirects: Mapping[int, Send], send: Send, request: Request) -> Reply:
    token = _redirects.set(redirects)
    try:
        return await send(request)
    finally:
        _redirects.reset(token)


def _play_back(
    wrapper: WrapperModel, play_back: Callable[[Request, str], Awaitable[Reply]], request: Request, fingerprint: str
) -> Awaitable[Reply]:
    return _redirect(wrapper, lambda sent: play_back(sent, fingerprint), wrapper.complete, request)


async def _info_at(price: Price, inner: ModelTraits, resources: Resources) -> ModelInfo:
    return replace(await inner.info(resources), price=price.highest, usual_price=price)
