"""The exception hierarchy, ordered by the scope of the failure.

Any other exception from a backend fails one batch, which is retried a bounded number of times.
"""


class InputError(Exception):
    """Invalid input. The message names the file, the line or field, and the fix."""


class FatalError(Exception):
    """Nothing more can succeed (a wrong key, no credit, a full disk): the job stops."""


class WorkerError(Exception):
    """The backend is unusable (a dead engine, a lost CUDA context): its worker is replaced."""


class ModelError(Exception):
    """One model cannot be evaluated (a corrupt or mismatched checkpoint): other models continue."""


class ItemError(Exception):
    """One image failed, and a retry would not help or was already made."""


class CorruptImageError(ItemError):
    """An image is missing, cannot be decoded, or does not match its digest."""


class ItemRejectedError(ItemError):
    """A server permanently rejects this image (a content filter). It is not sent again."""


class InvalidReplyError(ItemError):
    """The judge's reply holds no verdict, after retries. The next run tries again."""
