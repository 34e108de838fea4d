"""Plans for the moving lattice: its runs, and the climb from one design to the next."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count

import numpy as np

from zakai.core.kernel import StepInfo
from zakai.core.lost_modes import far_modes, needed_depth
from zakai.core.plan import Plan, Solution
from zakai.core.problem import Problem
from zakai.core.run import Run
from zakai.core.substeps import Substeps
from zakai.core.threads import cores, thread_map
from zakai.errors import AccuracyError, ModelError
from zakai.model.table import Steps
from zakai.numerics.lattice import Range
from zakai.numerics.quadrature import gauss
from zakai.numerics.windows import Window
from zakai.solvers.grid.diagnostics import explodes, require_defined
from zakai.solvers.grid.point_mass.kernel import PointMassFilter
from zakai.solvers.grid.point_mass.levels import ExtrapolationScheme, RefinementState, Resolution
from zakai.solvers.grid.point_mass.patches import PatchedFilter
from zakai.solvers.grid.traits import corner_count, logarithmic, obstacle, prior_parts, spiky
from zakai.transitions.time_grid import most_steps, resolve_time, subdivide

SHARED = {1: (128, 448, 1536), 2: (32, 48, 64, 100), 3: (24, 32)}
"""Sizes that smaller lattices may be padded to."""

COMPILING = 1e11
"""Compiling for one more size takes about as long as so many floating-point operations."""

SMOOTHING = 4
"""A smoother's run costs about as much as so many of the filter's."""

USES = 60
"""A fit costs about as much as so many runs."""

MEMORY = 1e9
"""The most bytes for a step's kernels, which keeps a whole run under 2 GB."""

WORK = {False: 1e12, True: 6e12}
"""The most floating-point operations of one attempt, without and with a tol of the user's; more for long tables."""


@dataclass
class LatticeRefinement:
    """Makes the runs of one problem, and remembers their reports."""

    problem: Problem
    template: PointMassFilter
    rows: Steps  # the data's rows, with their gaps cut into pieces
    done: dict[Resolution, tuple[Run, StepInfo]] = field(default_factory=dict)
    wasted: dict[int, float] = field(default_factory=dict)  # on idle nodes, for each size that has been compiled
    ahead: dict[tuple[Resolution, int], StepInfo] = field(default_factory=dict)  # by size, and not yet asked for

    @classmethod
    def of(cls, problem: Problem) -> "LatticeRefinement":
        spikes = spiky(problem)
        windows = _stored_windows(problem) if problem.resumed else problem.hints.windows or prior_parts(problem)
        template = (partial(PatchedFilter, windows=Window.stacked(windows)) if windows else PointMassFilter)(
            fk=problem.fk,
            logs=logarithmic(problem),
            order=12 if problem.tol >= 1e-8 else 16,
            corners=corner_count(problem, spikes),
            spikes=spikes,
        )
        return cls(problem, template, problem.table.rows)

    @property
    def applies(self) -> bool:
        return obstacle(self.problem) is None

    @property
    def walled(self) -> bool:
        return bool((self.problem.fk.space.bounded & ~np.array(self.template.logs)).any())

    @cached_property
    def gaussian_tails(self) -> bool:
        """Whether the law's far tails may resemble a Gaussian's: the dynamics are linear, and no law is heavy."""
        return self.template.motion.exact and not (
            self.problem.fk.law_shapes.heavy_states or self.problem.fk.law_shapes.heavy_observations
        )

    @cached_property
    def suits(self) -> bool:
        """Whether the lattice can be expected to converge quickly, or to be quicker than the mesh."""
        return self.applies and (not self.walled or self.before_mesh) and not self.problem.fk.law_shapes.heavy_states

    @property
    def before_mesh(self) -> bool:
        """Whether this is a long chain of one state, for whose every row the mesh would integrate a matrix anew."""
        system, varies = self.problem.fk.system, self.problem.fk.structure.inhomogeneous
        return system.dim == 1 and system.discrete_time and varies and len(self.problem.table) > 64

    @property
    def compiling(self) -> float:
        """The work of compiling for one more size, which is far more if noise must be diffused on the lattice."""
        return COMPILING * (4 if self.diffuses else 1)

    @property
    def diffuses(self) -> bool:
        return not (self.problem.fk.structure.constant_noise or any(self.template.logs))

    @property
    def splits(self) -> bool:
        """Whether the steps in time have an error."""
        return not self.problem.fk.discrete_time and (
            self.problem.fk.structure.time_dependent or not self.template.motion.exact
        )

    @cached_property
    def timed_rows(self) -> Steps:
        """The data's rows, cut wherever the dynamics change quickly in time."""
        problem, rows = self.problem, self.problem.table.rows
        if not (self.splits and problem.fk.structure.time_dependent):
            return rows
        points = np.asarray(problem.fk.space.clamp(np.random.default_rng(0).normal(size=(4, problem.fk.dim))))
        return resolve_time(problem.fk, rows, points, max(0.01 * problem.tol, 1e-7))

    def cut(self, longest: float) -> bool:
        """Cut the gaps into pieces of at most this length, unless there would be too many."""
        rows = self.timed_rows
        counts = np.ceil(rows.dt / longest) if self.splits and not self.template.motion.exact else np.ones(len(rows.t))
        if counts.sum() > most_steps(rows):
            return False
        self.rows, self.done, self.ahead = subdivide(rows, counts), {}, {}
        return True

    def solutions(self) -> Iterator[Solution]:
        """Ever finer plans, until the next would pass the limit of work or of memory."""
        problem, gaps = self.problem, self.problem.table.rows.dt
        if reason := obstacle(problem):
            raise ModelError(reason)
        self.cut(1.5 * gaps.sum() / np.count_nonzero(gaps) if gaps.any() else np.inf)
        limit = WORK[problem.strict] * max(1, len(problem.table) / 2000)
        base = np.log(max(len(problem.table), 20) / problem.tol) - 0.3
        at = RefinementState(
            base, problem.fk.dim, problem.fk.law_shapes.heavy_observations, extra=1.1 * problem.hints.depth
        )
        best = np.inf

        for tried in count():
            design = at.design(self.splits)
            if not design or (tried and self._cost(design) > limit):
                return
            fine = design.settings[0]
            if tried and self._memory(fine) > MEMORY:
                return
            self._foresee(design.in_space().settings)
            first = self._info(fine)
            piece, deeper = self._piece(first), at.deepened(first, fine, self._needed(fine))
            if piece or deeper:
                # This run shows that the plan is unfit, whatever its checks would say.
                plan, estimate, *_ = self._solution(ExtrapolationScheme([fine], [1.0], []))[0]
                unknown = np.where(np.isinf(estimate.loglik) & bool(piece), np.nan, estimate.loglik)
                yield Solution(
                    plan, estimate._replace(loglik=unknown, loglik_error=np.inf), _TOO_FAST if piece else _FAR_OUT
                )
                if piece and not self.cut(piece):
                    return
                at = at if piece else deeper or at
                continue

            if (
                at.level
                and (in_space := self._solution(design.in_space())[1][0]) > 2
                and at.climbed(in_space).design(True)
            ):
                at = at.climbed(in_space)
                continue
            solution, misses = self._solution(design)
            yield solution
            miss = problem.error_ratio(solution.estimate)
            if np.isneginf(first.loglik).any() or self._rests(miss, best):
                return
            best = min(best, miss)
            if self.splits and at.level == 0:
                misses = self._solution(design.apart())[1]
            in_space, in_time = misses[0], max(misses[1:], default=0)
            # An error in space shows in the check of time too, but not the reverse.
            if in_time > max(0.5, 2 * in_space * (in_space > 0.5)):
                at = at.quickened(in_time)
            elif problem.hints.depth and self._cost(at.climbed(in_space).design(self.splits)) > limit:
                at = at.climbed(1.0)  # once the nodes resolve a far mode, one more rung shows it
            else:
                at = at.climbed(in_space)

    def _cost(self, design: ExtrapolationScheme | None) -> float:
        """The work of its runs that have not been made."""
        return sum(self._work(s) for s in design.settings if s not in self.done) if design else np.inf

    def _needed(self, setting: Resolution) -> float:
        """The depth that a run asks for. With several states it is dear, so the worst case needs a place for a mode."""
        (run, info), problem = self.done[setting], self.problem
        hinted = problem.hints.depth
        least, most = (max(needed_depth(info, problem.fk.system, whole), hinted) for whole in (False, True))
        if most == least or problem.fk.dim == 1 or far_modes(problem, info.mean[run.row_steps], info.sd[run.row_steps]):
            return most
        return least

    def _rests(self, miss: float, best: float) -> bool:
        """Whether to stop short. Without a tol of the user's, a dear climb does once it is near its aim or crawls."""
        problem, crawls = self.problem, self.walled and max(4, best / 3) < miss < np.inf
        if crawls and self.before_mesh and not self.template.corners:
            return True
        runs = sum(map(self._work, self.done)) * (SMOOTHING if problem.smoothed else 1)
        near = miss < 3 and runs > WORK[False] / 4
        spent = runs * (USES if problem.likelihood_only else 1) + self.compiling * len(self.wasted)
        stuck = crawls and spent > 0.6 * WORK[False]
        return not problem.strict and (near or stuck) and min(miss, best) * problem.tol < 0.5

    def _piece(self, info: StepInfo) -> float | None:
        """A shorter length for the pieces, if the drift is too fast for them."""
        diagnostics = info.diagnostics
        rates, longest = diagnostics.rate[(diagnostics.rate > 0) & np.isfinite(info.loglik)], self.rows.dt.max()
        fitting = 1.5 / np.median(rates) if rates.size else np.inf
        if np.nansum(diagnostics.lost - diagnostics.escaped) > 0.01:
            return min(longest / 30, fitting)
        return fitting if longest > 1.7 * fitting else None

    def _solution(self, design: ExtrapolationScheme) -> tuple[Solution, list[float]]:
        """The attempt, and by how much each check alone says that it misses."""
        self._foresee(design.settings)
        problem, infos = self.problem, [self._info(setting) for setting in design.settings]
        runs = tuple(self.done[setting][0] for setting in design.settings)
        if len(runs) > 1:
            require_defined(runs, infos, problem.tol)
            if (row := explodes(runs, infos, problem.tol)) is not None:
                raise AccuracyError(cause := self._explosion(row, design.settings[0]), rows={row: cause})
        # Beside a wall the error may fall only as the root of the step.
        checks = (np.array(design.checks) * (1 + self.walled)).tolist()
        if problem.likelihood_only:
            runs = tuple(self._run(setting, self._lasting_size(setting, design)) for setting in design.settings)
        plan = Plan(runs, list(design.value), checks, problem.fk.space.wrap)
        misses = [problem.error_ratio(replace(plan, checks=[check]).combine(infos)) for check in checks]
        estimate = plan.combine(infos)
        if checks and (risk := self._risk(infos[0])) > problem.tol:
            # Both rungs may have lost the same mode, so their agreement says nothing. More nodes would keep it.
            estimate, misses = estimate._replace(loglik_error=estimate.loglik_error + risk), [np.inf, *misses[1:]]
        return Solution(plan, estimate, _failure_reason(design.settings[0], misses)), misses

    def _risk(self, info: StepInfo) -> float:
        """What the mass that one state's lattice left out could come to, where later rows fit the rest badly."""
        gain = needed_depth(info, self.problem.fk.system, whole=True) if self.problem.fk.dim == 1 else 0
        lost = np.nanmax(info.diagnostics.lost - info.diagnostics.escaped)
        return float(lost * np.exp(min(gain, 700))) if gain > 8 and lost > 0 else 0.0

    def _explosion(self, row: int, setting: Resolution) -> str:
        finer = setting._replace(nodes=8 * setting.nodes, pieces=6)
        setting = finer if self.problem.fk.dim == 1 and self._work(finer) < 1e11 else setting
        escaped = self._info(setting).diagnostics.lost[self.done[setting][0].steps_of(row)]
        return (
            f"{self.problem.table.where(row)}: the SDE explodes. Given the earlier rows, about "
            f"{100 * (1 - (1 - escaped).prod()):.2g}% of its paths reach infinity before this one. Check the drift's "
            "sign, or bound the state with min or max."
        )

    def _info(self, setting: Resolution) -> StepInfo:
        if setting not in self.done:
            run = self._run(setting, size := self._size(setting))
            info = self.ahead.pop((setting, size), None)
            self.done[setting] = run, info or run.infos(self.problem.params)
        return self.done[setting][1]

    def _foresee(self, settings: list[Resolution]) -> None:
        """Make these runs side by side, if there are the cores and the memory. That alters no choice, and no result."""
        twin = replace(self, wasted=dict(self.wasted))
        keys = [(setting, twin._size(setting)) for setting in settings if setting not in self.done]
        keys = [key for key in keys if key not in self.ahead]
        if cores() > 1 and sum(self._memory(setting._replace(nodes=size)) for setting, size in keys) <= MEMORY:
            self.ahead |= zip(
                keys, thread_map(lambda key: self._run(*key).infos(self.problem.params), keys), strict=True
            )

    def _run(self, setting: Resolution, size: int) -> Run:
        nodes, depth, pieces, points = setting
        dim, rows, kernel = self.problem.fk.dim, self.rows, self.template
        substeps = Substeps(cut=_unsplit)
        if self.splits:
            substeps = Substeps(float(rows.dt.max()), partial(gauss_steps, pieces=pieces, points=points))
        if kernel.motion.noiseless and not kernel.corners:
            # Nodes that are never spread again cost little, and must serve every row.
            nodes, size = (n * {1: 16, 2: 4, 3: 2}[dim] for n in (nodes, size))
        stride = 1.2 / (pieces * points)
        if kernel.corners:
            rule = gauss(nodes)
            kernel = replace(
                kernel, rule=(np.pad(rule[0], (0, size - nodes), "edge"), np.pad(rule[1], (0, size - nodes)))
            )
        kernel = replace(kernel, size=size, count=nodes, depth=depth, span=self._span(depth), stride=stride)
        kernel = replace(kernel, tilted=float(depth > Range.SINGLE.value and self.gaussian_tails))
        longest = 64 if size**dim < 2**14 and len(self.rows.t) > 16 else 8
        return self.problem.run(kernel, substeps.cut(rows), longest, substeps)

    def _size(self, setting: Resolution) -> int:
        """A size to pad the lattice to. Idle nodes are put up with until they have cost as much as compiling."""
        own, shared = self._work(setting), SHARED[self.problem.fk.dim]
        waste = {n: self._work(setting._replace(nodes=n)) - own for n in {*shared, *self.wasted} if n >= setting.nodes}
        compiled = [n for n in sorted(waste) if n in self.wasted and self.wasted[n] + waste[n] < self.compiling]
        # A problem that has outgrown one size will likely need more nodes yet.
        outgrown = setting.nodes > max(self.wasted, default=np.inf)
        allowed = self.compiling * (0.7 if outgrown else 1 / USES if self.problem.optimised else 1 / 8)
        size = compiled[0] if compiled else max((n for n in waste if waste[n] < allowed), default=setting.nodes)
        self.wasted[size] = self.wasted.get(size, 0) + waste.get(size, 0)
        return size

    def _lasting_size(self, setting: Resolution, design: ExtrapolationScheme) -> int:
        """The size for a run that will be repeated. In a fit, one program serves all the runs of a plan."""
        if not self.problem.optimised:
            return setting.nodes
        fine = design.settings[0]
        cheap = (
            n for n in self.wasted if 0 <= self._work(fine._replace(nodes=n)) - self._work(fine) < COMPILING / USES
        )
        return min(cheap, default=fine.nodes)

    def _span(self, depth: float) -> Range:
        if self.problem.fk.dim == 1 or depth > Range.DOUBLE.value:
            return Range.UNLIMITED
        noise = 3e-6 * np.sqrt(len(self.rows.t))
        return Range.SINGLE if depth < Range.SINGLE.value and noise < self.problem.tol / 5 else Range.DOUBLE

    def _memory(self, setting: Resolution) -> float:
        """The bytes that a step's kernels take."""
        dim, size = self.problem.fk.dim, 4 if self._span(setting.depth) is Range.SINGLE else 8
        return size * (dim + 1) * (self.template.corners + 1) * setting.nodes ** (dim + 1) * (dim > 1)

    def _work(self, setting: Resolution) -> float:
        """Roughly the floating-point operations of a run, counting an exponential as a hundred."""
        nodes, depth, pieces, points = setting
        kernel, dim = self.template, self.problem.fk.dim
        cloud = nodes**dim * (kernel.corners + 1) * kernel.patches
        steps = len(self.rows.t) * (pieces * points if self.splits else 1)
        if kernel.motion.noiseless:
            return steps * cloud * 1e5
        each = min(1e4 + self.diffuses * 2.5 * dim**3 * nodes**2, 1e5)
        pair = {Range.SINGLE: 1.2, Range.DOUBLE: 2, Range.UNLIMITED: 200}[self._span(depth)]
        return steps * (cloud * (pair * nodes**dim + 100 * dim * nodes + each) + 2e6)


_TOO_FAST = "The dynamics are too fast for the gaps between rows: check the units of time, or remove a fast state."
_FAR_OUT = (
    "The grid could not follow the law as far into its tails as the rows need. The law may be too thin or curved for "
    "it, so try the method particle; or a row may be an outlier."
)


def _failure_reason(setting: Resolution, misses: list[float]) -> str:
    if len(misses) > 1 and misses[1] > 10 * misses[0]:
        return _TOO_FAST
    if setting.depth > 100:
        return _FAR_OUT
    return f"The law has features too fine for {setting.nodes} nodes a state: try other coordinates, or particles."


def _stored_windows(problem: Problem) -> tuple[Window, ...]:
    """One for each patch of a stream's stored law. They divide nothing, since it is divided already."""
    dim, patches = problem.fk.dim, int((problem.checkpoint or {}).get("patches", 0))
    return (Window(0.0, np.zeros(dim), np.zeros((dim, dim))),) * patches


def _unsplit(rows: Steps) -> Steps:
    return rows._replace(solver_data=0 * rows.t)


def gauss_steps(rows: Steps, pieces: int, points: int) -> Steps:
    """Cut each step into equal pieces, and each of those in proportion to the Gauss weights.

    A part's `solver_data` is the fraction of it at which the noise is added: its Gauss point.
    """
    nodes, weights = gauss(points)
    split, ends = subdivide(subdivide(rows, pieces), points), np.append(np.cumsum(weights)[:-1], 1)
    part, whole = (np.cumsum(split.dt > 0) - 1) % points, split.dt * points
    t = split.t + whole * (ends[part] - (part + 1) / points)
    return split._replace(t=t, dt=whole * weights[part], solver_data=(1 - (ends - nodes) / weights)[part])
