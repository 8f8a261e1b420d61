"""AWS credentials that stay current for as long as kiln runs."""

from contextlib import suppress

from botocore.credentials import (
    CredentialProvider,
    CredentialResolver,
    Credentials,
    ReadOnlyCredentials,
)
from botocore.exceptions import BotoCoreError, CredentialRetrievalError
from botocore.session import Session

# boto3 renews a role's, SSO's and a credential process's itself, but reads these only once.
_FILES = ("shared-credentials-file", "config-file")


def keep_current(session: Session) -> None:
    """Make a session ask where it found its credentials, before each request."""
    chain = session.get_component("credential_provider")
    session.register_component("credential_provider", CredentialResolver([_Provider(chain)]))


class _Provider(CredentialProvider):
    METHOD = "kiln"

    def __init__(self, chain: CredentialResolver) -> None:
        self._chain = chain

    def load(self) -> Credentials | None:
        if (found := self._chain.load_credentials()) is None:
            return None
        file = self._chain.get_provider(found.method) if found.method in _FILES else None
        return _Current(found, file)


class _Current(Credentials):
    def __init__(self, found: Credentials, file: CredentialProvider | None) -> None:
        super().__init__("", "", method=found.method)
        self._found, self._file = found, file

    def get_frozen_credentials(self) -> ReadOnlyCredentials:
        if self._file:
            # While another program rewrites the file, it may hold nothing or half a login.
            with suppress(BotoCoreError):
                self._found = self._file.load() or self._found
        try:
            return self._found.get_frozen_credentials()
        except RuntimeError as error:
            # This is how boto3 says that renewed credentials have expired too.
            raise CredentialRetrievalError(provider=self.method, error_msg=error) from error
