"""Which replicas load a new version before its commit, and in what order."""

from fleet.control.member import Member
from fleet.control.trial import Trial


async def load_in_waves(trial: Trial, *, scouting: bool, rolling: bool) -> None:
    """Scouts go before the rest. When rolling, half of a pool is left for after the commit."""
    if scouting:
        await trial.load(_scouts(trial, spare=0))
        await trial.load(_scouts(trial, spare=1))  # the first may have been at fault
        if trial.objection():
            return
    spared = await _load_half(trial) if rolling else set()
    untried = trial.untried()
    await trial.load(member for pool in untried if pool not in spared for member in untried[pool])
    trial.compare()


def _scouts(trial: Trial, spare: int) -> list[Member]:
    """One for each pool that has none passing, if that leaves `spare` others untouched."""
    pools = trial.untried()
    return [m[0] for pool, m in pools.items() if len(m) > spare and not trial.passing(pool)]


async def _load_half(trial: Trial) -> set[str]:
    """Returns the pools in which enough passed. Without a trainer, only a peer can vouch."""
    enough, untried, half = 1 if trial.refereed else 2, trial.untried(), list[Member]()
    for pool, members in untried.items():
        scouts = len(trial.passing(pool))
        half += members[: max(enough - scouts, (len(members) - scouts + 1) // 2)]
    await trial.load(half)
    return {pool for pool in untried if len(trial.passing(pool)) >= enough}
