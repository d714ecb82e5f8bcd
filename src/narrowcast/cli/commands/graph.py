from narrowcast.errors import InputError


def graph() -> None:
    raise InputError("This command is not built yet.")
