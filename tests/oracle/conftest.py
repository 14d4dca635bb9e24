from pydoc_data.topics import topics

import pytest


@pytest.fixture(scope="session")
def prose():
    """English that every machine with Python has: pages of its language reference."""
    return "\n".join(topics[name] for name in ("objects", "execmodel", "import", "assignment", "calls", "types"))
