"""Windows' limit on the length of a path."""

import sys
from pathlib import Path

from tools.installing import SetupError

# With long paths off, no folder may have over 247 characters. The deepest in PyTorch's wheel has
# 156, and the CUDA build's name adds to that. Renew this with the pin on torch.
LONGEST_ROOT = 247 - len("\\.venv\\Lib\\site-packages\\") - 156 - len("+cu130")

SETTINGS_KEY = r"SYSTEM\CurrentControlSet\Control\FileSystem"
SHORTEN_OR_ENABLE = (
    "Move the course's folder somewhere short, such as C:\\pistar. Or turn long paths on, in a\n"
    "terminal opened with 'Run as administrator':\n"
    f"  reg add HKLM\\{SETTINGS_KEY} /v LongPathsEnabled /t REG_DWORD /d 1 /f\n"
    "Then run this again."
)


def require_room_for_torch(root: Path) -> None:
    length = len(str(root))
    if length > LONGEST_ROOT and limits_paths():
        raise SetupError(
            f"The path of the course's folder has {length} characters:\n  {root}\n"
            f"Windows has long paths turned off, so PyTorch's files leave room for {LONGEST_ROOT}."
            f"\n{SHORTEN_OR_ENABLE}"
        )


def limits_paths() -> bool:
    if sys.platform == "win32":
        import winreg

        try:
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, SETTINGS_KEY) as key:
                return not winreg.QueryValueEx(key, "LongPathsEnabled")[0]
        except OSError as error:
            return isinstance(error, FileNotFoundError)  # unset is off; unreadable is unknown
    return False


def without_limit(path: Path) -> str:
    """An absolute path, spelled so that what lies under it may be of any length."""
    text = str(path)
    if sys.platform != "win32" or text.startswith("\\\\?\\"):
        return text
    return "\\\\?\\UNC" + text[1:] if text.startswith("\\\\") else "\\\\?\\" + text
