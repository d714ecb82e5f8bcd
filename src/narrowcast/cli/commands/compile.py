from narrowcast.errors import InputError


def compile() -> None:
    raise InputError("This command is not built yet.")
