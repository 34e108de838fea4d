"""The moving lattice's runs on one problem: their steps, their kernels and their cost."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from zakai.core.kernel import StepInfo
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.core.substeps import Substeps
from zakai.core.threads import cores, thread_map
from zakai.model.table import Steps
from zakai.numerics.chunking import CHUNKS, chunk_within
from zakai.numerics.lattice import Range
from zakai.numerics.quadrature import gauss
from zakai.numerics.trees import PyTree, take
from zakai.numerics.windows import Window
from zakai.solvers.grid import traits
from zakai.solvers.grid.point_mass.kernel import PointMassFilter
from zakai.solvers.grid.point_mass.levels import Resolution
from zakai.solvers.grid.point_mass.padding import COMPILING, Padding
from zakai.solvers.grid.point_mass.patches import PatchedFilter
from zakai.transitions.time_grid import most_steps, resolve_time, subdivide

MEMORY = 1e9
"""The most bytes for a step's kernels, which keeps a whole run under 2 GB."""

CHUNK_NODES = 2**20 - 1
"""The most nodes in all the steps of a chunk."""

STRIDE = 1.2
"""The drift's rate times its Runge–Kutta step, at one Gauss point a piece. It shrinks with the steps in time."""

NOISELESS_NODES = {1: 16, 2: 4, 3: 2}
"""Nodes that are never spread again cost little and must serve every row, so each axis has so many times more."""

SINGLE_ROUNDING = 3e-6
"""The error that float32 kernels add to a step's log-likelihood."""


class LatticeRuns:
    """Makes runs at any resolution, and remembers their infos."""

    def __init__(self, problem: Problem, template: PointMassFilter) -> None:
        self.problem = problem
        self.fk = problem.fk
        self.template = template  # a kernel that lacks only its resolution
        self.steps = problem.table.rows  # with their gaps cut by `cut_gaps`
        self.done: dict[Resolution, tuple[Run, StepInfo]] = {}
        self._ahead: dict[tuple[Resolution, int], StepInfo] = {}  # by size, and not yet asked for
        # Compiling takes far longer if noise must be diffused on the lattice.
        self.padding = Padding(self.fk.dim, self.work, COMPILING * (4 if self._diffuses else 1), problem.optimised)

    @classmethod
    def of(cls, problem: Problem) -> "LatticeRuns":
        """With the kernel that the model, and any hints or stored law, call for."""
        narrow = traits.has_narrow_components(problem)
        windows = _stored_windows(problem) if problem.resumed else problem.hints.windows or traits.prior_parts(problem)
        kind = partial(PatchedFilter, windows=Window.stacked(windows)) if windows else PointMassFilter
        template = kind(
            fk=problem.fk,
            logs=traits.logarithmic(problem),
            order=12 if problem.tol >= 1e-8 else 16,
            breakpoints=traits.breakpoint_count(problem, narrow),
            narrow_components=narrow,
        )
        return cls(problem, template)

    # How well the lattice suits the model.

    @property
    def applies(self) -> bool:
        return traits.lattice_refusal(self.fk) is None

    @cached_property
    def suits(self) -> bool:
        """Whether the lattice can be expected to converge quickly, or to be quicker than the mesh."""
        return self.applies and (not self.bounded or self.mesh_is_slow) and not self.fk.law_shapes.heavy_states

    @property
    def bounded(self) -> bool:
        """Whether some state has a boundary that taking logs does not remove."""
        return bool((self.fk.space.bounded & ~np.array(self.template.logs)).any())

    @property
    def mesh_is_slow(self) -> bool:
        """Whether this is a long chain of one state, for whose every row the mesh would integrate a matrix anew."""
        fk = self.fk
        return fk.dim == 1 and fk.discrete_time and fk.structure.inhomogeneous and len(self.problem.table) > 64

    @property
    def splits(self) -> bool:
        """Whether the steps in time have an error."""
        return not self.fk.discrete_time and (self.fk.structure.time_dependent or not self.template.splitting.exact)

    @property
    def _diffuses(self) -> bool:
        return not (self.fk.structure.constant_noise or any(self.template.logs))

    @cached_property
    def _gaussian_tails(self) -> bool:
        """Whether the law's far tails may resemble a Gaussian's: the dynamics are linear, and no law is heavy."""
        laws = self.fk.law_shapes
        return self.template.splitting.exact and not (laws.heavy_states or laws.heavy_observations)

    # Steps.

    def cut_gaps(self, longest: float) -> bool:
        """Cut the gaps into steps of at most this length, and forget all runs. False if there would be too many."""
        steps = self._resolved_in_time
        if self.splits and not self.template.splitting.exact:
            counts = np.ceil(steps.dt / longest)
        else:
            counts = np.ones(len(steps.t))
        if counts.sum() > most_steps(steps):
            return False
        self.steps = subdivide(steps, counts)
        self.done, self._ahead = {}, {}
        return True

    @cached_property
    def _resolved_in_time(self) -> Steps:
        """The data's rows, cut wherever the dynamics change quickly in time."""
        fk, rows = self.fk, self.problem.table.rows
        if not (self.splits and fk.structure.time_dependent):
            return rows
        points = np.asarray(fk.space.clamp(np.random.default_rng(0).normal(size=(4, fk.dim))))
        return resolve_time(fk, rows, points, max(0.01 * self.problem.tol, 1e-7))

    # Runs.

    def result(self, resolution: Resolution) -> tuple[Run, StepInfo]:
        """The run and its steps' infos, which are computed only once."""
        if resolution not in self.done:
            size = self.padding.size_for(resolution)
            self.padding = self.padding.after(resolution, size)
            run = self.run(resolution, size)
            info = self._ahead.pop((resolution, size), None) or run.infos(self.fk.params)
            self.done[resolution] = run, info
        return self.done[resolution]

    def prefetch(self, resolutions: Sequence[Resolution]) -> None:
        """Make these runs in parallel, if there are the cores and the memory. That alters no choice, and no result."""
        if cores() == 1:
            return
        padding, jobs = self.padding, []
        for resolution in resolutions:
            if resolution not in self.done:
                size = padding.size_for(resolution)
                padding = padding.after(resolution, size)
                if (resolution, size) not in self._ahead:
                    jobs.append((resolution, size))
        if sum(self.memory(resolution._replace(nodes=size)) for resolution, size in jobs) <= MEMORY:
            infos = thread_map(lambda job: self.run(*job).infos(self.fk.params), jobs)
            self._ahead.update(zip(jobs, infos, strict=True))

    def run(self, resolution: Resolution, size: int) -> Run:
        """Padded to `size` nodes along each axis. Nothing is computed yet."""
        kernel = self._kernel(resolution, size)
        if self.splits:
            cut = partial(gauss_steps, pieces=resolution.pieces, points=resolution.points)
            substeps = Substeps(float(self.steps.dt.max()), cut)
        else:
            substeps = Substeps(cut=_unsplit)
        # Idle steps cost as much as any other, so a short table is not padded far.
        longest = CHUNKS[1] if len(self.steps.t) > 2 * CHUNKS[0] else CHUNKS[0]
        longest = min(longest, chunk_within(CHUNK_NODES, kernel.size**self.fk.dim))
        return self.problem.run(kernel, substeps.cut(self.steps), longest, substeps)

    def _kernel(self, resolution: Resolution, size: int) -> PointMassFilter:
        nodes, cutoff, pieces, points = resolution
        rule = None
        if self.template.breakpoints:
            abscissae, weights = gauss(nodes)
            rule = np.pad(abscissae, (0, size - nodes), "edge"), np.pad(weights, (0, size - nodes))
        elif self.template.splitting.noiseless:
            factor = NOISELESS_NODES[self.fk.dim]
            nodes, size = factor * nodes, factor * size
        return replace(
            self.template,
            size=size,
            count=nodes,
            log_tail_cutoff=cutoff,
            span=self._span(cutoff),
            stride=STRIDE / (pieces * points),
            tilted=float(cutoff > Range.SINGLE.value and self._gaussian_tails),
            rule=rule,
        )

    def _span(self, log_tail_cutoff: float) -> Range:
        """The cheapest arithmetic that keeps such tails, and the tolerance."""
        if self.fk.dim == 1 or log_tail_cutoff > Range.DOUBLE.value:
            return Range.UNLIMITED
        rounding = SINGLE_ROUNDING * np.sqrt(len(self.steps.t))
        return (
            Range.SINGLE if log_tail_cutoff < Range.SINGLE.value and rounding < self.problem.tol / 5 else Range.DOUBLE
        )

    # Costs.

    def memory(self, resolution: Resolution) -> float:
        """The bytes that a step's kernels take. With one state they are never stored."""
        dim = self.fk.dim
        if dim == 1:
            return 0
        each = 4 if self._span(resolution.log_tail_cutoff) is Range.SINGLE else 8
        return each * (dim + 1) * (self.template.breakpoints + 1) * resolution.nodes ** (dim + 1)

    def work(self, resolution: Resolution) -> float:
        """Roughly the floating-point operations of a run, counting an exponential as a hundred."""
        nodes, cutoff, pieces, points = resolution
        kernel, dim = self.template, self.fk.dim
        sources = nodes**dim * (kernel.breakpoints + 1) * kernel.patches
        steps = len(self.steps.t) * (pieces * points if self.splits else 1)
        if kernel.splitting.noiseless:
            return steps * sources * 1e5
        each_source = min(1e4 + 2.5 * dim**3 * nodes**2, 1e5) if self._diffuses else 1e4
        each_pair = {Range.SINGLE: 1.2, Range.DOUBLE: 2, Range.UNLIMITED: 200}[self._span(cutoff)]
        return steps * (sources * (each_pair * nodes**dim + 100 * dim * nodes + each_source) + 2e6)


def unpadded(runs: tuple[Run, ...]) -> tuple[Run, ...]:
    """For a stream. A plan's lattices are padded as far as a few rows can bear, but a stream has many.

    Its runs share just one size.
    """
    kernels: list[PyTree] = [run.kernel for run in runs]
    shared = max(kernel.count for kernel in kernels)
    if kernels[0].fk.dim == 1:
        shared = max(2 ** (shared - 1).bit_length(), 64)

    def trimmed(kernel: PointMassFilter) -> PointMassFilter:
        size = min(shared, kernel.size)
        return replace(kernel, size=size, rule=take(kernel.rule, slice(size)))

    return tuple(replace(run, kernel=trimmed(kernel)) for run, kernel in zip(runs, kernels, strict=True))


def _stored_windows(problem: Problem) -> tuple[Window, ...]:
    """One for each patch of a stream's stored law. They divide nothing, since it is divided already."""
    dim, patches = problem.fk.dim, int((problem.checkpoint or {}).get("patches", 0))
    return (Window(0.0, np.zeros(dim), np.zeros((dim, dim))),) * patches


def _unsplit(steps: Steps) -> Steps:
    return steps._replace(solver_data=0 * steps.t)


def gauss_steps(steps: Steps, pieces: int, points: int) -> Steps:
    """Cut each step into equal pieces, and each of those in proportion to the Gauss weights.

    A part's `solver_data` is the fraction of it at which the noise is added: its Gauss point.
    """
    nodes, weights = gauss(points)
    ends = np.append(np.cumsum(weights)[:-1], 1)
    even = subdivide(subdivide(steps, pieces), points)
    part = (np.cumsum(even.dt > 0) - 1) % points
    piece = even.dt * points
    t = even.t + piece * (ends[part] - (part + 1) / points)
    return even._replace(t=t, dt=piece * weights[part], solver_data=(1 - (ends - nodes) / weights)[part])
