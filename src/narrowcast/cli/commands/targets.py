from __future__ import annotations

import json

from narrowcast.cli.flags import Json


def targets(as_json: Json = False) -> None:
    """Show which runtimes can run here, and what they can do on this CPU."""
    from narrowcast.api.inspect import targets
    from narrowcast.cli.views import show_host

    host = targets()
    if as_json:
        print(json.dumps(host, indent=1))
    else:
        show_host(host)
