"""Checking, before the model loads, what a run resumes from: a saved cache or a reuse folder."""

from typing import Any, NamedTuple

from .._base.options import Options
from .._reuse.folder import Folder
from .._saving.archive import open_archive
from .._saving.options import merged_options


class SavedDocument(NamedTuple):
    path: str
    tokens: list[int]
    text: str | None  # version 1 files and the library's do not record it
    options: Options  # under which it will run

    @classmethod
    def open(cls, path: str, given: dict[str, Any]) -> "SavedDocument":
        with open_archive(path, verify=False) as archive:  # loading reads it all anyway
            description = archive.description
            tokens, text = description["tokens"], description.get("document")
            if tokens is None or len(tokens) != description["length"]:
                raise ValueError(
                    f"{path} does not record its tokens, so it cannot be matched to the prompt; "
                    "make it with --save-cache"
                )
            options = Options(**merged_options(archive, given))
        return cls(path, tokens, text if isinstance(text, str) else None, options)

    def begins(self, prompt: list[int]) -> bool:
        return self.tokens == prompt[:-1][: len(self.tokens)]

    def check(self, prompt: list[int]) -> None:
        if not self.begins(prompt):
            more = "" if self.text else " (it does not record its text, so give --prompt-file)"
            raise ValueError(
                f"the {len(self.tokens)} tokens in {self.path} are not a prefix of the prompt; use "
                f"the model, document{more} and --raw setting that saved it, or save it again"
            )


def check_reuse_dir(folder: str | None) -> None:
    if folder is not None:
        Folder(folder)  # makes it or refuses it
