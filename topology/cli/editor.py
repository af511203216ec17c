"""Runs the user's editor on a private temporary file."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from topology.cli.output import print_notice
from topology.client.display import try_decode_utf8
from topology.client.repair import read_file, undo_editor_additions
from topology.errors import UserError


class ExternalEditor:
    """Edits one text in a temporary file. `close` can keep the file, so that a rejected edit is not lost."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._original, self._resubmit_option = b"", ""

    def edit_text(self, original: str, suffix: str, *, resubmit_option: str) -> str:
        """`resubmit_option` is the option of `dlq repair` that reads the file if it is kept."""
        editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
        self._original, self._resubmit_option = original.encode(), resubmit_option
        # The directory is private, so the editor's swap and backup files are too.
        self._path = path = Path(tempfile.mkdtemp(prefix="dlq-repair-"), f"record{suffix}")
        path.touch(0o600)
        path.write_bytes(self._original)
        try:
            subprocess.run([*shlex.split(editor), path], check=True)
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            raise UserError(f"The editor {editor!r} failed, so nothing was changed. Check $EDITOR. ({error})") from None
        if (edited := try_decode_utf8(undo_editor_additions(original, read_file(path)))) is None:
            raise UserError("The edited text is not UTF-8. Save it as UTF-8.")
        path.write_bytes(edited.encode())  # --value-file reads it byte for byte
        return edited

    def close(self, *, keep_edit: bool) -> None:
        if (path := self._path) is None:
            return
        if keep_edit and path.is_file() and path.read_bytes() != self._original:
            resubmit = f"{self._resubmit_option} {shlex.quote(str(path))}"
            print_notice(
                f"Your text is kept. Submit it with `{resubmit}`, then delete that directory: it holds the payload."
            )
        else:
            shutil.rmtree(path.parent, ignore_errors=True)
