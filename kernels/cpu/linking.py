"""Optimising a kernel once, as a whole.

numba optimises each function that a kernel calls, and turns it into machine code. It then does so
again in every caller, and three times more around a parallel loop, though only the last copy runs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target

from ..notice import say_once

_OLDEST_TRIED, _NEWEST_TRIED = (0, 65), (0, 68)  # releases of numba, whose insides this relies on
_LOOP_BODY = "__numba_parfor_gufunc"  # it gets a wrapper for Python, which nothing calls


class _LazyLibrary(JITCodeLibrary):
    """It stays plain IR, for a kernel to link, until the address of a function is asked for."""

    _is_linked = _is_built = False

    def finalize(self) -> None:
        for library in self._linking_libraries:
            self._reload_init.update(library._reload_init)
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        if not self._is_built:
            if _LOOP_BODY in name or name not in _defined(self._final_module):
                return 0
            self._is_built = True
            self._link()
            self._optimize_final_module()
            self._final_module.verify()
            self._finalize_final_module()
        return int(super().get_pointer_to_function(name))

    def _optimize_functions(self, module: Any) -> None:
        """The passes over the whole kernel include these."""
        module.data_layout = self.codegen._data_layout

    def _get_module_for_linking(self) -> Any:
        """For a caller from outside our kernels, which shares numba's own functions with them."""
        self._link()
        return super()._get_module_for_linking()

    def _link(self) -> None:
        """Takes in each library that it leads to, once."""
        if self._is_linked:
            return
        self._is_linked = True
        module, found, whole = self._final_module, dict.fromkeys([self]), []
        own, waiting = _defined(module), list(self._linking_libraries)
        while waiting:
            if (library := waiting.pop()) in found:
                continue
            found[library] = None
            if isinstance(library, _LazyLibrary) and not library._is_linked:
                module.link_in(library._final_module, preserve=True)
                waiting += library._linking_libraries
            else:
                whole.append(library)
        for name in _defined(module) - own:  # so that what is inlined everywhere can go
            module.get_function(name).linkage = "linkonce_odr"
        for library in whole:  # of these the linker takes only what is called by now
            module.link_in(library._get_module_for_linking(), preserve=True)


def _defined(module: Any) -> set[str]:
    functions = (each for each in module.functions if not each.is_declaration)
    return {each.name for each in functions if each.linkage.name == "external"}


@contextmanager
def optimising_once() -> Iterator[None]:
    """For the time in which a kernel compiles, when numba's lock keeps other threads out."""
    codegen = cpu_target.target_context.codegen()
    if untried := not _OLDEST_TRIED <= numba.version_info.short <= _NEWEST_TRIED:
        say_once("with numba {}.{}, kernels would compile in less time".format(*_NEWEST_TRIED))
    if untried or "create_library" in vars(codegen):  # or a kernel within a kernel
        yield
        return

    def set_env(name: str, environment: Any) -> None:
        if codegen._engine.is_symbol_defined(name):  # only machine code has a place for it
            type(codegen).set_env(codegen, name, environment)

    codegen.create_library = lambda name: _LazyLibrary(codegen, name)
    codegen.set_env = set_env
    try:
        yield
    finally:
        del codegen.create_library, codegen.set_env
