"""The JAX primitive that calls a `Host`.

Order rule: it has an ordered effect, so XLA hands a token from each call to the next, and can
neither drop, merge nor swap them. Every transformation that could is refused.

`io_callback` has such an effect too, but is slow, as it makes a JAX array of each argument.
`buffer_callback` is fast, but has no order. This calls the handlers that jaxlib has for them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core, effects
from jax._src.interpreters import ad, batching, mlir, partial_eval

from shmvec._base.errors import BadValueError
from shmvec._base.trees import Array, Tree, name_path
from shmvec.adapters._jax.host import Column, Host
from shmvec.adapters._jax.runs import call_from_xla


class _Stepping(effects.Effect):  # type: ignore[misc]
    def __repr__(self) -> str:
        return "a step of shmvec's envs"


_STEPPING = _Stepping()
effects.ordered_effects.add_type(_Stepping)
effects.lowerable_effects.add_type(_Stepping)
effects.control_flow_allowed_effects.add_type(_Stepping)

_primitive = core.Primitive("shmvec_call")
_primitive.multiple_results = True


def call(host: Host, arguments: Sequence[jax.Array]) -> list[jax.Array]:
    return list(_primitive.bind(*arguments, host=host))


def as_argument(value: object, name: str) -> jax.Array:
    if any(isinstance(each, jax.Array) for each in jax.tree.leaves(value)):
        argument = jnp.asarray(value)
    else:
        array = np.asarray(value)
        argument = Column.of(name, array.shape, array.dtype).holding(array)
    if jnp.issubdtype(argument.dtype, jnp.floating) and argument.dtype.itemsize < 4:
        return argument.astype(np.float32)  # numpy has no bfloat16, and float32 holds it exactly
    return argument


def as_actions(tree: Tree, actions: object, rows: int) -> list[jax.Array]:
    arguments = []
    for leaf, value in zip(tree.leaves, tree.flatten(actions, "actions"), strict=True):
        name, shape = name_path("actions", leaf.path), (rows, *leaf.shape)
        arguments.append(argument := as_argument(value, name))
        if argument.shape != shape:
            raise BadValueError(f"{name} has shape {argument.shape}; expected {shape}")
    return arguments


def _eagerly(*arguments: jax.Array, host: Host) -> list[jax.Array]:
    values = host.values([np.array(each) for each in arguments])
    try:
        results = host.as_arrays(values)
    except BadValueError:  # the envs have moved, and nobody gets the results
        host.require_reset()
        raise
    return list(jax.device_put([each.copy() for each in results]))  # which it may adopt


def _shapes(*_: object, host: Host) -> tuple[list[core.ShapedArray], set[_Stepping]]:
    return [core.ShapedArray(x.leaf.shape, x.leaf.dtype) for x in host.columns], {_STEPPING}


def _in_place(host: Host, _context: object, _token: object, *buffers: Array) -> tuple[()]:
    """These are XLA's own, and last only until it returns: arguments, a token, and results."""
    count = len(buffers) - len(host.columns) - 1
    results = call_from_xla(host, [np.asarray(each).copy() for each in buffers[:count]])
    for buffer, result in zip(buffers[count + 1 :], results, strict=True):
        np.asarray(buffer)[...] = result
    return ()


def _by_copies(host: Host, token: object, *arguments: Array) -> tuple[object, ...]:
    """XLA has copied the arguments from the device, and copies the results before it goes on."""
    results = call_from_xla(host, [each.copy() for each in arguments])
    return token, *map(np.ascontiguousarray, results)


def _lower(
    target: str,
    callback: Callable[..., object],
    ctx: mlir.LoweringRuleContext,
    *operands: object,
    host: Host,
) -> list[object]:
    module = ctx.module_context
    module.add_keepalive(host)
    module.add_host_callback(functools.partial(callback, host))
    with_tokens = ctx.replace(
        avals_in=[core.abstract_token, *ctx.avals_in],
        avals_out=[core.abstract_token, *ctx.avals_out],
    )
    rule, index = jax.ffi.ffi_lowering(target, has_side_effect=True), len(module.host_callbacks) - 1
    token = ctx.tokens_in.get(_STEPPING)
    token, *results = rule(with_tokens, token, *operands, index=np.uint64(index))
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({_STEPPING: token})))
    return list(results)


def _refuse_vmap(*_: object, host: Host) -> NoReturn:
    raise TypeError(
        "vmap cannot map over a step of real envs, as there is only one set of them. "
        "Make more envs, and reshape their batch."
    )


def _refuse_grad(*_: object, host: Host) -> NoReturn:
    raise TypeError(
        "a step of real envs cannot be differentiated. Collect the rollout outside of grad, "
        "and differentiate the loss on it."
    )


def _partly(trace: Any, *tracers: Any, host: Host) -> object:  # noqa: ANN401
    """For a gradient, JAX moves what it can compute at once out of a loop, or does it twice."""
    if all(each.is_known() for each in tracers):
        _refuse_grad(host=host)
    return trace.default_process_primitive(_primitive, tracers, {"host": host})


_primitive.def_impl(_eagerly)
_primitive.def_effectful_abstract_eval(_shapes)
_on_the_cpu = functools.partial(_lower, "xla_buffer_python_cpu_callback", _in_place)
_on_a_gpu = functools.partial(_lower, "xla_ffi_python_gpu_callback", _by_copies)
mlir.register_lowering(_primitive, _on_the_cpu, platform="cpu")
mlir.register_lowering(_primitive, _on_a_gpu, platform="gpu")
batching.fancy_primitive_batchers[_primitive] = _refuse_vmap
ad.primitive_jvps[_primitive] = _refuse_grad
partial_eval.custom_partial_eval_rules[_primitive] = _partly
