"""Draws a picture for each recipe of masks.md, from the recipe's own code: python docs/mask_pictures.py"""

import re
from pathlib import Path
from typing import Any

import torch

GUIDE = Path(__file__).parent / "guides" / "masks.md"
TOKENS = 36
_CELL = 4
_SHADES = ("#d6e6f2", "#aecde4", "#82b0d2", "#5290bc", "#2471a3")


def recipes() -> dict[Path, dict[str, Any]]:
    """By its picture, the `score_mod` and `mask_mod` that the code after it defines."""
    found = {}
    for picture, code in re.findall(r"!\[.*?\]\((masks/[\w-]+\.svg)\)\n\n```python\n(.*?)```", GUIDE.read_text(), re.S):
        exec(code, names := {})
        found[GUIDE.parent / picture] = {role: names[role] for role in ("score_mod", "mask_mod") if role in names}
    return found


def _colours(score_mod: Any = None, mask_mod: Any = None) -> list[list[str | None]]:
    """For the first sequence and head: None where a key is hidden, and darker where a score of 0 ends higher."""
    zero, keys, scores = torch.tensor(0), torch.arange(TOKENS), torch.zeros(TOKENS, TOKENS)
    place = zero, zero, keys[:, None], keys
    kept = mask_mod(*place).expand_as(scores) if mask_mod else scores == 0
    scores = score_mod(scores, *place).detach() if score_mod else scores
    low, high = scores[kept].min(), scores[kept].max()
    shades = (((scores - low) / (high - low)).nan_to_num(1).clamp(0, 1) * (len(_SHADES) - 1) + 0.51).int()
    return [[_SHADES[shades[i, j]] if kept[i, j] else None for j in range(TOKENS)] for i in range(TOKENS)]


def picture(**functions: Any) -> str:
    """A path for each colour, with a stroke for each run of keys."""
    strokes: dict[str, str] = {}
    for row, colours in enumerate(_colours(**functions)):
        starts = [key for key in range(TOKENS) if key == 0 or colours[key] != colours[key - 1]]
        for start, end in zip(starts, [*starts[1:], TOKENS], strict=True):
            if colour := colours[start]:
                strokes[colour] = strokes.get(colour, "") + f"M{start} {row}.5H{end}"
    size = f'width="{TOKENS * _CELL}" height="{TOKENS * _CELL}" viewBox="0 0 {TOKENS} {TOKENS}"'
    paths = [f'<path d="{path}" stroke="{colour}"/>' for colour, path in sorted(strokes.items())]
    frame = f'<rect width="{TOKENS}" height="{TOKENS}" fill="white" stroke="#999" stroke-width="0.4"/>'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} shape-rendering="crispEdges">', frame, *paths, "</svg>\n"]
    )


if __name__ == "__main__":
    for path, functions in recipes().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(picture(**functions))
