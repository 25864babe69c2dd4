"""Load a task, and hold it to the model's tokenizer and context, before any engine starts."""

from collections.abc import Callable, Iterable
from typing import Any

from fleet.errors import ConfigError, describe
from fleet.models.prompts import PromptEncoder, Template, is_unfinished
from fleet.plan import Plan
from fleet.recipes.task.dialogue import Dialogue
from fleet.recipes.task.load import LoadedTask, load_task
from fleet.recipes.task.problems import opening
from fleet.recipes.task.sources import Shuffled
from fleet.types import Rollout

NO_TEMPLATE = " For a model without a chat template, set task.chat=false."


def prepare_task(plan: Plan) -> tuple[LoadedTask, Dialogue | None]:
    task = load_task(plan.config.task, plan.config.seed)
    encoder = PromptEncoder(plan.model, trust_remote_code=plan.trusts_remote_code)
    dialogue = Dialogue(encoder.tokenizer, task.schemas) if task.tools else None
    if task.settings.dataset != "sums":
        source = task.source
        trained = source.problems if isinstance(source, Shuffled) else source.draw(1, 1)
        openings = ((one.place, opening(one, task.settings)) for one in trained + task.held_out)
        encode = dialogue.begin if dialogue else encoder.encode
        _check(openings, encode, encoder.template, context_of(plan))
    return task, dialogue


def context_of(plan: Plan) -> int:
    """The longest sequence that the loop's pools all take."""
    chosen = plan.config.train.pool if plan.config.train else None
    engines = (pool.engine for pool in plan.pools if chosen in (None, pool.name))
    return int(min(e.get("max_model_len", plan.model.shape.max_positions) for e in engines))


def _check(
    openings: Iterable[tuple[str, Any]],
    encode: Callable[[Any], Any],
    template: Template,
    limit: int,
) -> None:
    """A token is at least a byte, so of prompts with the same roles most need not be encoded."""
    overheads: dict[tuple[str, ...], int] = {}
    for place, prompt in openings:
        roles = () if isinstance(prompt, str) else tuple(message["role"] for message in prompt)
        usual = not (roles and (is_unfinished(prompt) or template.applied_in(prompt)))
        if usual and overheads.get(roles, limit) + len(str(prompt).encode()) < limit:
            continue
        try:
            ids = encode(prompt)
        except Exception as error:  # a chat template can raise anything
            raise ConfigError(f"{place}: cannot encode it: {describe(error)}") from None
        if isinstance(ids, Rollout):
            hint = "" if template.tokenizer.chat_template else NO_TEMPLATE
            raise ConfigError(f"{place}: cannot encode it: {ids.error_detail}.{hint}")
        if len(ids) >= limit:
            raise ConfigError(
                f"{place}: its {len(ids):,} tokens leave no room within "
                f"engine.max_model_len={limit:,}"
            )
        if usual:
            overheads[roles] = min(len(ids), overheads.get(roles, limit))
