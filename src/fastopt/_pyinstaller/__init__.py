"""PyInstaller finds this directory through the package's entry point."""


def get_hook_dirs() -> list[str]:
    return list(__path__)
