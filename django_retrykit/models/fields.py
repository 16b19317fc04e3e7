"""Columns that ENCRYPTION_KEYS encrypts. Code that reads a model gets the plain text, if its process has the key."""

from typing import TYPE_CHECKING, Any

from django.db import models
from django.db.models.lookups import Exact, In

from celery_retrykit.settings import get_settings
from celery_retrykit.stores.failures import PRIVATE_IN_HISTORY
from celery_retrykit.stores.sealing import Keyring, changed

_Field = models.Field[Any, Any] if TYPE_CHECKING else object


def _keyring() -> Keyring:
    return get_settings().scope.keyring


class _Sealed(_Field):  # type: ignore[valid-type,misc]
    is_alike = False

    def deconstruct(self) -> Any:
        """A migration sees the plain field, since the column is the same."""
        name, _, args, options = super().deconstruct()
        return name, f"django.db.models.{type(self).__bases__[-1].__name__}", args, options

    def from_db_value(self, value: Any, *context: Any) -> Any:
        return value and _keyring().open(value)

    def pre_save(self, model_instance: Any, add: bool) -> Any:
        value = super().pre_save(model_instance, add)
        return _keyring().seal(value, self.is_alike) if isinstance(value, str) else value


class SealedText(_Sealed, models.TextField):
    pass


class SealedLabel(_Sealed, models.CharField):
    """An encrypted text that a query can still compare with a plain one."""

    is_alike = True

    def get_lookup(self, lookup_name: str) -> Any:
        def equal(column: Any, value: Any) -> Any:
            return In(column, _keyring().spellings(value)) if isinstance(value, str) else Exact(column, value)

        return equal if lookup_name == "exact" else super().get_lookup(lookup_name)


class SealedHistory(_Sealed, models.JSONField):
    def from_db_value(self, value: Any, *context: Any) -> Any:
        history, keyring = models.JSONField.from_db_value(self, value, *context), _keyring()
        return changed(history, PRIVATE_IN_HISTORY, keyring.open) if keyring else history

    def pre_save(self, model_instance: Any, add: bool) -> Any:
        history, keyring = super().pre_save(model_instance, add), _keyring()
        return changed(history, PRIVATE_IN_HISTORY, keyring.seal) if keyring else history
