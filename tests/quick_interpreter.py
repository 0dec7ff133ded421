"""Spares Triton's interpreter two kinds of work that change no result, and are half its time."""

from dataclasses import replace

from triton.runtime import interpreter


def install():
    # It checks each int32 operation for overflow, and outside debug mode throws the verdict away.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches Triton's language at each call within a kernel. Once for a file and launch will do.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_anew(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
