"""Texts as one flat list of places: each prompt once, then the responses a position at a time.

That is the order in which sampling meets them. No place is padding, and each has the position
that it would have in its own text, so a score cannot depend on what else is in the batch.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Int
from torch import Tensor

from course_lib.hardware.devices import CPU
from course_lib.models.gpt2.attention import along_lines


class Layout:
    """Line i is the prompt `owners[i]` and then the first `counts[i]` of `tokens[i]`.

    The arguments are on the CPU, and every prompt must own a line. These are on `device`:

    ids, positions   (place)
    lines            (line, position)   the places of each line
    line, step       (response place)   where in `tokens` each place after the prompts' is from
    prompt_ends      (prompt)           the place of each prompt's last token
    """

    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        owners: Int[Tensor, " line"],
        tokens: Int[Tensor, "line token"],
        counts: Int[Tensor, " line"],
        device: torch.device,
    ) -> None:
        with CPU:
            sizes = torch.tensor([len(prompt) for prompt in prompts])
            self.prompt_places = int(sizes.sum())
            step, line = (torch.arange(tokens.shape[1])[:, None] < counts).nonzero().T
            ids = torch.cat([*map(torch.tensor, prompts), tokens[line, step]])
            starts = sizes[owners]
            positions = torch.cat([*map(torch.arange, sizes.tolist()), starts[line] + step])

            width, ends = int((starts + counts).max()), sizes.cumsum(0) - 1
            lines = (ends - sizes + 1)[owners, None] + torch.arange(width)
            lines = lines.minimum(ends[owners, None])
            lines[line, starts[line] + step] = torch.arange(self.prompt_places, len(ids))
            first_lines = (owners == torch.arange(len(prompts))[:, None]).byte().argmax(-1)
            homes = torch.cat([first_lines.repeat_interleave(sizes), line]) * width + positions

        self.ids, self.positions = ids.to(device), positions.to(device)
        self.lines = lines.to(device)
        self.line, self.step, self.prompt_ends = line.to(device), step.to(device), ends.to(device)
        self.attend = along_lines(self.lines, homes.to(device))
