"""A problem as the kernels see it. GPUs, nodes, pools, services and waiting jobs are numbered from 0.

GPUs are numbered node by node, nodes island by island, and islands pool by pool. An option is a waiting job
at one of its sizes; its run time and gain depend on the pool too. A `first_*` array has a last entry that
closes the last range.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuplan.model.units import Floats, Ints

Cells: TypeAlias = NDArray[np.int16]  # [step, gpu]

NOBODY = -1
WAITING = -1
NEVER = 2**40


class ClusterArrays(NamedTuple):
    first_node: Ints  # [pool]
    first_island: Ints  # [pool]
    island_nodes: Ints  # [island] its first node
    first_gpu: Ints  # [node]
    smallest_node: int  # its GPUs
    open_until: Ints  # [step, node] a job that starts then must end by this step, unless it is `reach`
    reach: int  # the step after which no window starts; at least the horizon
    in_window: NDArray[np.bool_]  # [step, node] or empty, if there is no maintenance
    node: Ints  # [gpu]
    ready: Ints  # [gpu] the step by which the service that holds it now can have let go
    until: Cells  # the step at which the GPU is next taken: by a running job, a floor or a closure
    wanted: Cells  # in how many earlier steps services would hold the GPU, if no job were started
    free: Ints  # [pool, step] GPUs that neither running jobs nor services' floors hold
    spare: Ints  # [pool, step] the same, less what services want; may be negative
    squeeze: Floats  # [pool, step, gpus] the price of leaving services that many GPUs short


class JobArrays(NamedTuple):
    first_option: Ints  # [job]
    first_slot: Ints  # [job] its place in `Schedule.gpus`
    release: Ints  # [job] also waits for the running jobs that it comes after
    eligible: Ints  # [job, pool]
    size: Ints  # [option]
    per_node: Ints  # [option] 0 unless the job states its shape
    steps: Ints  # [option, pool] not cut by the horizon if a window lies past it
    shape: Ints  # [option] equal for options that fit in the same places
    gain: Floats  # [option, pool, start] value, plus the lateness saved; never rises with the start


class LimitArrays(NamedTuple):
    """What else bounds a job. Every array is empty if nothing does."""

    choice: Ints  # [job] its row of `nodes`
    nodes: Ints  # [choice, node] whether the job may use it
    need: Floats  # [job, resource] CPUs and memory, on each of its nodes
    room: Floats  # [step, node, resource] what running jobs leave; empty if no waiting job needs any
    team: Ints  # [job] or NOBODY, if its team has no quota
    quota: Ints  # [team]
    most: Ints  # [team]
    held: Ints  # [team, step] by running jobs
    borrowing: Floats  # [step] the cost of a GPU above a quota
    first_link: Ints  # [job]
    after: Ints  # [link] a waiting job that must end first; there is no cycle


class UsageArrays(NamedTuple):
    """The `room` and `held` of `LimitArrays`, with the jobs placed so far."""

    room: Floats
    held: Ints
    end: Ints  # [job] NOBODY before its turn, and NEVER if it is left waiting


class ServiceArrays(NamedTuple):
    """The elastic part of each service, above its floor, counted in replicas."""

    pool: Ints  # [service]
    replica: Ints  # [service] GPUs in each
    by_priority: Ints  # services, the most important first
    most: Ints  # [service, step]
    level: Ints  # [service, step] the least that meets demand within the swap cap
    budget: Ints  # [service, step] swaps
    unmet: Floats  # [service, step] GPUs of demand above the floor
    price: Floats  # [service] of one unmet GPU for one step
    inherited: Ints  # [service] replicas held now
    held: Ints  # [service, slot] their GPUs, replica by replica
    preference: Ints  # each pool's GPUs, in the order in which services take them
    rank: Ints  # [gpu] its place in that order


class Floors(NamedTuple):
    """The GPUs that services hold whatever the jobs do."""

    service: Ints  # [gpu] or NOBODY
    since: Ints  # [gpu] the horizon, if it is in no floor
    until: Ints  # [gpu]
    ready: Ints  # [gpu] as in `ClusterArrays`


class Schedule(NamedTuple):
    """What the search varies (`order`, `option`, `avoid_services`), and what the builder makes of it."""

    order: Ints
    option: Ints  # [job]
    avoid_services: Ints  # [1] whether jobs keep off every GPU that a service would hold
    start: Ints  # [job] or WAITING
    pool: Ints  # [job]
    taken: Ints  # [job] the option that was placed
    declined: Ints  # [job] whether it passed over a start that was not worth the shortfall
    gpus: Ints  # [slot]
    net: Floats  # [job] its gain less the borrowing that it adds


class Grid(NamedTuple):
    """The builder's working state."""

    until: Cells  # the step at which the GPU is next taken; the step itself if it is taken now
    load: Ints  # [pool, step] GPUs held by the jobs placed
    in_the_way: Ints  # [1] the cells that jobs take of those that services would hold
    no_fit: Ints  # [pool, shape, start] the earliest end for which no block was found
    toll: Floats  # [step] the shortfall that the job in hand would add before this step
    barred: Ints  # [node] whether the job in hand must keep off it
    block: Ints  # the GPUs last found
    sums: Ints  # [gpus] scratch for choosing nodes
    scores: Ints  # [node] likewise


class Routes(NamedTuple):
    """The router's working state, and its answer in `owner`."""

    owner: Cells  # the service that holds the GPU above its floor, or NOBODY
    target: Ints  # [service, step]
    due: Ints  # [service, step] replicas that must be gone by exactly this step
    replicas: Ints  # [service] held in this step
    left: Ints  # [service] swaps left in this step
    held: Ints  # [service, slot]
    deadline: Ints  # [service, replica]
