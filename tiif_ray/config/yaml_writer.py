"""Write plain data as YAML that `yaml_reader` reads back unchanged."""

import io
import json
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from tiif_ray.utils.booleans import BOOLEAN_WORDS


class _Representer(SafeRepresenter):
    def represent_text(self, text: str) -> Any:
        style: str | None
        if text.lower() in BOOLEAN_WORDS or not text.replace("\n", "").isprintable():
            style = '"'
        else:
            style = "|" if "\n" in text.strip() and text == text.strip() else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Representer.add_representer(str, _Representer.represent_text)


def dump_yaml(data: Any) -> str:
    """Return JSON-like `data` in block style, with its keys in their original order."""
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer = _Representer
    yaml.default_flow_style, yaml.sort_base_mapping_type_on_output = False, False  # type: ignore[assignment]
    yaml.width = 1 << 20
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(json.loads(json.dumps(data, default=dict)), stream)
    return stream.getvalue()
