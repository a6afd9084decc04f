from tests.storage.conftest import no_other_hosts, short_pauses  # noqa: F401
