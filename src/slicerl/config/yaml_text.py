"""Reads the YAML of an experiment, and refuses what YAML would lose in silence."""

from collections.abc import Hashable, Mapping

import yaml

from slicerl.errors import InputError


class _Loader(yaml.SafeLoader):
    def construct_mapping(
        self, node: yaml.MappingNode, deep: bool = False
    ) -> dict[Hashable, object]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"{key.value} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def scan_plain(self) -> yaml.ScalarToken:
        token = super().scan_plain()
        # YAML would take the rest of `End with #### 5` for a comment.
        if self.prefix(2) == "##" and self.line == token.end_mark.line:
            problem = "the text would be cut off at ##"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=token.end_mark)
        return token


def read_settings(path: str, data: bytes) -> Mapping[str, object]:
    try:
        values = yaml.load(data, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or getattr(error, "reason", error)
        raise InputError(
            f"{where} is not valid YAML: {problem}.{_quoted_line(mark)}",
            "Save it as UTF-8 with nothing but the settings, use plain spaces and no tabs, "
            "and quote text that holds a colon or a #.",
        ) from error
    if not isinstance(values, Mapping | None):
        raise InputError(f"{path} does not hold settings.", "Write one `name: value` on each line.")
    return values or {}


def _quoted_line(mark: yaml.Mark | None) -> str:
    """As Python quotes it, which shows a tab or a no-break space."""
    if mark is None or not mark.buffer:
        return ""
    line = mark.buffer.rstrip("\0").split("\n")[mark.line :][:1]
    return f" The line is {''.join(line)[:100]!r}."
