"""Gathers the rows that cannot be used, so that one message names them all."""

from dataclasses import dataclass, field

from slicerl.errors import InputError

_EXPLAINED = 20
_NAMED = 1000
_REMEDIES = 3


@dataclass
class BadRows:
    """The first few are explained. Of the others, only the places are kept."""

    count: int = 0
    errors: list[InputError] = field(default_factory=list)
    other_places: list[str] = field(default_factory=list)

    def add(self, where: str, error: InputError) -> None:
        self.count += 1
        if self.count <= _EXPLAINED:
            self.errors.append(error)
        elif self.count <= _NAMED:
            self.other_places.append(where)

    def refusal(self, split: str, good: int) -> InputError:
        remedies = list(dict.fromkeys(error.remedy for error in self.errors))[:_REMEDIES]
        if good:
            remedies.append("To go on without such rows, set env.bad_rows to drop.")
        if self.count == 1:
            cause = self.errors[0].cause
        elif good:
            cause = f"{self._share(split, good)} cannot be used:{self._listing()}"
        else:  # The fault is most likely in a setting, and the same for all.
            cause = f"None of the {self.count:,} {split} rows can be used. {self.errors[0].cause}"
        return InputError(cause, " ".join(remedies))

    def notice(self, split: str, good: int) -> str:
        return f"Dropped {self._share(split, good)}, as env.bad_rows says:{self._listing()}"

    def _share(self, split: str, good: int) -> str:
        return f"{self.count:,} of {self.count + good:,} {split} rows"

    def _listing(self) -> str:
        lines = [error.cause for error in self.errors]
        by_file: dict[str, list[str]] = {}
        for where in self.other_places:
            file, _, place = where.rpartition(", ")
            by_file.setdefault(file, []).append(place)
        for file, places in by_file.items():
            lines.append(f"Also {file}: {', '.join(places)}." if file else f"{', '.join(places)}.")
        if self.count > _NAMED:
            lines.append(f"And {self.count - _NAMED:,} more.")
        return "".join(f"\n    {line}" for line in lines)
