"""What a config needs of a cluster, worked out without starting anything."""

from fleet.plan.planner import Plan, PoolPlan, TrainerPlan, find_model, make_plan
