"""AgentBoard's text game in plain Python, on minigrid's environment. It shares no code with the product."""

from collections import Counter, deque

from minigrid.core.constants import IDX_TO_COLOR, IDX_TO_OBJECT
from minigrid.envs.babyai.core.verifier import AfterInstr, AndInstr, BeforeInstr

LEFT, RIGHT, FORWARD, PICKUP, DROP, TOGGLE = range(6)
HEADINGS = [(1, 0), (0, 1), (-1, 0), (0, -1)]  # as (ahead, right)
LOOSE = ("key", "ball", "box")

# A wording that says the bare facts, and names each kind of feedback.
FEEDBACK = (
    "already_there",
    "empty",
    "unrecognized",
    "no_menu",
    "blocked",
    "nothing_to_drop",
    "no_room_to_drop",
)
ABOUT_A_THING = ("no_path", "door_closed", "no_key", "wrong_key")
WORDING = "\n".join(
    [
        '[turn]\nfirst = "$mission/$observation"\nlater = "$observation"',
        '[view]\nlead_in = ""\nonly_walls = ""\nnothing = "void;"\nahead = "$name,$number,$ahead,$aside;"',
        'left = "$name,$number,$ahead,-$aside;"\nright = "$name,$number,$ahead,$aside;"',
        'barrier = "$type at $ahead;"\ncarrying = "with $name"\nempty_handed = "with nothing"',
        '[ending]\nsuccess = "!success"\nfailure = "!failure"',
        'step_limit = "!step_limit"\nout_of_turns = "!late"',
        "[feedback]",
        *(f'{key} = "{key}"' for key in FEEDBACK),
        *(f'{key} = "{key} $name $number"' for key in ABOUT_A_THING),
    ]
)


class View:
    def __init__(self, image, direction, with_menu=True):
        cells = {(6 - j, i - 3): image[i][j] for i in range(7) for j in range(7)}
        hand = cells.pop((0, 0))
        self.carried = None if hand[0] == 1 else f"{IDX_TO_COLOR[hand[1]]} {IDX_TO_OBJECT[hand[0]]}"
        self.types = {place: IDX_TO_OBJECT[cell[0]] for place, cell in cells.items()}
        self.things, counts = [], Counter()
        for f, r in sorted(cells, key=lambda place: (place[0] + abs(place[1]), -place[0], place[1])):
            kind, (_, colour, state) = self.types[f, r], cells[f, r]
            if kind in (*LOOSE, "door"):
                middle = f" {['open', 'closed', 'locked'][state]} " if kind == "door" else " "
                name = IDX_TO_COLOR[colour] + middle + kind
                counts[name] += 1
                self.things.append((name, counts[name], f, r))
        self.area = {
            (f, r)
            for f in range(-1 if direction in (0, 1) else 0, 7)
            for r in range(-3, 5 if direction in (1, 2) else 4)
            if self.types.get((f, r)) not in ("wall", *LOOSE)
        }
        self.menu, self.refusals = {}, {}
        if with_menu:
            self.first_ways = self.ways((FORWARD, LEFT, RIGHT))
            self.list_commands()

    def text(self):
        parts = [f"{name},{number},{f},{r};" for name, number, f, r in self.things]
        if not parts and "wall" not in self.types.values():
            parts = ["void;"]
        barriers = [f"{self.types[f, 0]} at {f};" for f in range(1, 7) if self.types[f, 0] in ("wall", "box")]
        return "".join(parts + barriers[:1]) + f"with {self.carried or 'nothing'}"

    def ways(self, order):
        """For each pose, the shortest way that comes first in this order. Poses are listed likewise."""
        ways, queue = {(0, 0, 0): []}, deque([(0, 0, 0)])
        while queue:
            f, r, h = pose = queue.popleft()
            for move in order:
                if move == FORWARD:
                    new = (f + HEADINGS[h][0], r + HEADINGS[h][1], h)
                else:
                    new = (f, r, (h + (1 if move == RIGHT else -1)) % 4)
                if new not in ways and new[:2] in self.area:
                    ways[new] = [*ways[pose], move]
                    queue.append(new)
        return ways

    def end(self, place, onto=False):
        for f, r, h in self.first_ways:
            if place == ((f, r) if onto else (f + HEADINGS[h][0], r + HEADINGS[h][1])):
                return f, r, h
        return None

    def actions(self, command):
        end, last = self.menu[command]
        return self.ways((RIGHT, LEFT, FORWARD))[end] + last

    def offer(self, text, end, last, refusal):
        if end:
            self.menu[text] = (end, last)
        else:
            self.refusals[text] = refusal

    def list_commands(self):
        here, front = (0, 0, 0), self.types[1, 0]
        self.menu |= {"turn left": (here, [LEFT]), "turn right": (here, [RIGHT])}
        self.offer("move forward", front not in ("wall", "box") and here, [FORWARD], "blocked")
        if not self.carried:
            self.offer_each("pickup", [thing for thing in self.things if "door" not in thing[0]], [PICKUP])
        room = self.carried and front not in ("wall", *LOOSE) and here
        self.offer("drop", room, [DROP], "no_room_to_drop" if self.carried else "nothing_to_drop")
        for name, number, f, r in self.things:
            door, (colour, state) = f"{name} {number}", name.split()[:2]
            if state == "open":
                self.offer(f"go through {door}", self.end((f, r), onto=True), [], f"no_path {door}")
            elif state == "closed" or (state == "locked" and self.carried == f"{colour} key"):
                self.offer(
                    f"toggle and go through {door}", self.end((f, r)), [TOGGLE, FORWARD], f"no_path {door}"
                )
                if (f, r) == (1, 0):
                    self.menu["toggle"] = (here, [TOGGLE])
            elif state == "locked":
                reason = "wrong_key" if "key" in (self.carried or "") else "no_key"
                self.refusals[f"toggle and go through {door}"] = f"{reason} {door}"
            if state == "closed":
                self.refusals[f"go through {door}"] = f"door_closed {door}"
        self.offer_each("go to", self.things, [])

    def offer_each(self, verb, things, last):
        counts = Counter()
        for name, _, f, r in things:
            end, thing = self.end((f, r)), f"{name} {counts[name] + 1}"
            self.offer(f"{verb} {thing}", end, last, f"no_path {thing}")
            counts[name] += bool(end)

    def shows(self, pattern):
        """A pattern of the task file is matched as text, against sentences in that file's own form."""
        sentences = [f"You are carrying a {self.carried}"] if self.carried else []
        for name, number, f, r in self.things:
            aside = f"{f} steps in front of you and {abs(r)} steps to your {'left' if r < 0 else 'right'}"
            sentences.append(
                f"There is a {name} {number} {aside if r else f'right in front of you {f} steps away'}"
            )
        pieces = [piece.strip(".") for piece in pattern.strip().split("**" if "**" in pattern else "*")]
        return any(all(piece in sentence for piece in pieces) for sentence in sentences)


def leaves(instruction):
    """Each leaf, with a function that says whether the verifier has recorded its success."""
    if not isinstance(instruction, AndInstr | BeforeInstr | AfterInstr):
        return [(instruction, lambda: False)]
    found = []
    for side in "ab":
        part = getattr(instruction, f"instr_{side}")
        if isinstance(part, AndInstr):
            found += leaves(part)
        else:
            found.append((part, lambda side=side: getattr(instruction, f"{side}_done") == "success"))
    return found


class Game:
    """`subgoals` are lists of alternative patterns, or for the mechanical rules the needed locks' places."""

    def __init__(self, env, rules, subgoals, max_turns):
        self.env, self.rules, self.turns_left = env, rules, max_turns
        self.look()
        self.open = (
            self.mechanical(subgoals) if rules == "mechanical" else [self.test(own) for own in subgoals]
        )
        self.total, self.ending, self.valid, self.valid_turns = len(self.open), None, False, 0

    def test(self, patterns):
        return lambda: any(map(self.view.shows, patterns))

    def mechanical(self, locks):
        env, tests = self.env, []

        def sees(things):
            places = [env.relative_coords(*thing.cur_pos) for thing in things if thing is not env.carrying]
            return any(place and self.image[place[0]][place[1]][0] for place in places)

        for leaf, done in leaves(env.instrs):
            tests.append(done)
            if not sees(leaf.desc.obj_set):
                tests.append(lambda leaf=leaf, done=done: sees(leaf.desc.obj_set) or done())
        for door in (env.grid.get(*place) for place in locks):
            tests.append(lambda door=door: self.image[3][6][:2] == [5, door.encode()[1]])
            if not (env.mission.startswith("open") and door in env.instrs.desc.obj_set):
                tests.append(lambda door=door: door.is_open)
        return tests

    def look(self):
        self.image = self.env.gen_obs()["image"].tolist()
        self.view = View(self.image, self.env.agent_dir)

    def award(self):
        met = [test for test in self.open if test()]
        for test in met if self.rules == "mechanical" else met[:1]:
            self.open.remove(test)

    @property
    def progress(self):
        met = self.total - len(self.open)
        if self.rules == "classic":
            return met / self.total
        return 1 if self.ending == "success" else min(met, self.total - 1) / self.total

    def play(self, command):
        """The next observation."""
        if command not in self.view.menu:
            unknown = "no_menu" if "check" in command.split() else "unrecognized" if command else "empty"
            text, self.valid = self.view.refusals.get(command, unknown), False
        elif actions := self.view.actions(command):
            text, self.valid = self.run(actions), True
        else:
            text, self.valid = "already_there", self.valid or self.rules != "classic"
        self.valid_turns += self.valid
        self.turns_left -= 1
        if not self.ending and not self.turns_left:
            self.ending, text = "late", text.removesuffix("!success")
        return text.removesuffix("!success") + f"!{self.ending}" if self.ending else text

    def run(self, actions):
        classic = self.rules == "classic"
        for action in actions:
            before, done = self.image, [done() for _, done in leaves(self.env.instrs)]
            obs, reward, terminated, truncated, _ = self.env.step(action)
            self.image = obs["image"].tolist()
            if classic:
                # In minigrid 2.3.0, opening the first of two strict doors was a mistake for the second.
                now = leaves(self.env.instrs)
                strict = all(getattr(leaf, "strict", False) for leaf, _ in now)
                terminated |= strict and not any(done) and any(done() for _, done in now)
            else:
                self.view = View(self.image, self.env.agent_dir, with_menu=False)
                self.award()
                if terminated or truncated:
                    self.ending = "success" if reward > 0 else "failure" if terminated else "step_limit"
            if self.ending or self.image == before:
                break
        self.view = View(self.image, self.env.agent_dir)
        if classic:
            self.award()
            if self.progress == 1 or (terminated and self.progress > 0.5):
                self.ending = "success"
        return self.view.text() + ("!success" if classic and terminated else "")
