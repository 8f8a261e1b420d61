"""The arguments that sign an image."""

from dataclasses import dataclass
from typing import Annotated

import dagger
from dagger import Doc, object_type

Cosign = Annotated[dagger.File, Doc("The cosign program, for Linux")]
Key = Annotated[dagger.Secret, Doc("The private key that `cosign generate-key-pair` wrote")]
KeyPassword = Annotated[dagger.Secret | None, Doc("The password of the private key")]


@object_type
@dataclass(kw_only=True)
class Signing:
    """What images are signed with"""

    cosign: dagger.File
    key: dagger.Secret
    password: dagger.Secret | None
