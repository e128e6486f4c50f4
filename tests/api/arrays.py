"""array.h through ctypes. Run as a program on several ranks, it checks the collectives."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_double, c_float, c_int, c_size_t, c_uint64, c_void_p

import numpy as np
from support import BUILD

LIBRARY = ctypes.CDLL(next(path for path in [BUILD / "libyoke.so", BUILD / "libyoke.dylib"] if path.exists()))
LIBRARY.yoke_error.restype = c_char_p
ALL = 1 << 14


class RefusalError(Exception):
    pass


class Settings(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("method", c_char_p),
        *((name, c_double) for name in ["learning_rate", "weight_decay", "largest_norm"]),
        ("schedule", c_char_p),
        *((name, c_size_t) for name in ["warmup", "steps"]),
    )


def argument(value):
    """A tuple is a shape, a list has arrays or names, and an int goes as 64 bits."""
    if isinstance(value, tuple):
        return [(c_size_t * len(value))(*value), c_size_t(len(value))]
    if isinstance(value, list):
        kind = c_char_p if value and isinstance(value[0], bytes) else c_void_p
        return [(kind * len(value))(*value)]
    if isinstance(value, np.ndarray):
        return [value.ctypes.data_as(c_void_p)]
    return [{float: c_float, int: c_uint64, str: str.encode}.get(type(value), lambda same: same)(value)]


def call(name, *arguments, gives=c_void_p):
    function = getattr(LIBRARY, f"yoke_{name}")
    function.restype = gives
    result = function(*(part for value in arguments for part in argument(value)))
    if gives in (c_void_p, c_bool) and not result:
        raise RefusalError(LIBRARY.yoke_error().decode())
    return c_void_p(result) if gives is c_void_p else result


class Graph:
    """Its other methods are the operations."""

    def __init__(self, threads=2):
        self.handle = call("graph_create", threads)

    def __del__(self):
        call("graph_free", self.handle, gives=None)

    def __getattr__(self, name):
        return lambda *arguments: call(f"array_{name}", *arguments)

    def variable(self, values):
        values = np.array(values, np.float32, order="C")
        return call("array_variable", self.handle, values, values.shape)

    def set(self, variable, values):
        call("array_set", variable, np.array(values, np.float32, order="C"), gives=c_bool)

    def read(self, array):
        shape = [
            call("array_size", array, axis, gives=c_size_t)
            for axis in range(call("array_axes", array, gives=c_size_t))
        ]
        values = ctypes.cast(call("array_values", array), POINTER(c_float))
        return (
            np.ctypeslib.as_array(values, [call("array_items", array, gives=c_size_t)]).reshape(shape).copy()
        )

    def gradients(self, result, arrays):
        found = (c_void_p * len(arrays))()
        call("array_gradients", result, arrays, len(arrays), found, gives=c_bool)
        return list(map(c_void_p, found))

    def optimizer(self, variables, gradients, **changes):
        settings = Settings()
        call("optimizer_defaults", ctypes.byref(settings), ctypes.sizeof(settings), gives=None)
        for name, value in changes.items():
            setattr(settings, name, value)
        optimizer = call("optimizer_create", ctypes.byref(settings), variables, gradients, len(variables))
        return lambda: call("optimizer_step", optimizer, gives=c_bool)


if __name__ == "__main__":
    group, graph = call("group_join", None), Graph(1)
    rank, size = (call(f"group_{name}", group, gives=c_int) for name in ["rank", "size"])
    values = np.arange(2.0 * size).reshape(size, 2)
    x, factor = graph.variable(values[rank]), rank + 1.0
    gathered, summed = graph.all_gather(x, group), graph.all_sum(x, group)
    assert (graph.read(gathered) == values).all() and (graph.read(summed) == values.sum(0)).all()
    for result, expected in [(gathered, values[rank]), (summed, values.sum(0))]:
        (gradient,) = graph.gradients(graph.scale(graph.multiply(result, result), factor), [x])
        assert (graph.read(gradient) == size * (size + 1) * expected).all()
    call("group_leave", group, gives=None)
    print("passed")
