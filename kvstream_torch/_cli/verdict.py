"""A plan in words: for `kvstream plan`, and for a command that refuses a job."""

from .._measure.plan import MemoryPlan
from .output import gib


def verdict(plan: MemoryPlan, refusal: str | None) -> str:
    """`refusal` is why the commands would not run the job, memory aside."""
    longest = f"With these settings the memory holds {plan.longest_context:,} tokens."
    trained = plan.trained_context
    if trained and trained < plan.longest_context:
        longest = f"{longest[:-1]}, and the model is trained for {trained:,}."
    refused = [f"The commands refuse this job as it stands: {refusal}."] if refusal else []
    if plan.fits:
        lines = [f"{'There is memory enough' if refusal else 'It fits'}. {longest}"]
    elif not plan.weights_fit:
        lines = [f"It does not fit: {_lacking(plan)}."]
    elif plan.flags is None:
        lines = [f"It does not fit, even with the smallest pool and format. {longest}"]
    else:
        lines = [f"It does not fit. {longest}"]
    if plan.four_bit:
        lines.append(f"A 4-bit checkpoint {_would_hold(plan.four_bit)}.")
    if plan.flags:
        effect = "changes the output a little" if plan.changes_output else "changes no output"
        outcome = "there is memory enough" if refusal else "it fits"
        lines += [f"Add this, which {effect}, and {outcome}:", plan.flags]
    return "\n".join(refused + lines)


def shortfall(plan: MemoryPlan) -> str:
    """Why a job is refused, in one line."""
    remedies = [f"add {plan.flags}"] if plan.flags else ["choose a smaller model"]
    if plan.four_bit and plan.four_bit.flags is not None:
        remedies.append(f"use a 4-bit checkpoint, which {_would_hold(plan.four_bit)}")
    if plan.longest_context:
        remedies.append(f"keep to {plan.longest_context:,} tokens")
    return f"{_lacking(plan)}; {', or '.join(remedies)} (see kvstream plan)"


def _lacking(plan: MemoryPlan) -> str:
    places = [("of RAM", plan.ram_bytes, plan.ram_limit)]
    if plan.device_limit is not None:
        places.insert(0, ("of the GPU", plan.device_bytes, plan.device_limit))
    if not plan.weights_fit:
        places = [(places[0][0], plan.weights_bytes, places[0][2])]
    lacks = " and ".join(
        f"{gib(needed)} GiB {place} where {gib(limit)} GiB is available"
        for place, needed, limit in places
        if limit is not None and needed > limit
    )
    return f"{'the job needs' if plan.weights_fit else 'the weights alone need'} {lacks}"


def _would_hold(plan: MemoryPlan) -> str:
    size = f"would take {gib(plan.weights_bytes)} GiB"
    if not plan.weights_fit:
        return f"{size}, which is still too much"
    room = f"{size} and leave room for {plan.longest_context:,} tokens"
    return f"{room}, or for this job with {plan.flags}" if plan.flags else room
