"""Writes the source of a random module, for `random_modules.py` to run."""

import textwrap
from typing import NamedTuple

HEADER = "import random\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
WIDTHS = [4, 6, 8, 8, 16, 16, 64]
LAYERS = ["ReLU()", "ReLU(True)", "ReLU(True)", "SiLU()", "GELU()", "LeakyReLU(0.1, True)"]
LAYERS += ["ReLU6()", "Hardswish()", "Sigmoid()", "Identity()", "Dropout(0.0)", "Dropout(0.2)"]
LAYERS += ["Dropout2d(0.2)"]


class Map(NamedTuple):
    """A feature map, whose sides are the image's halved `level` times and rounded up."""

    name: str
    channels: int
    level: int
    memory: str  # Maps that may overlap have the same.

    def __str__(self):
        return self.name


class Writer:
    """Writes one class. Each method listed in `write` adds a few lines to its forward."""

    def __init__(self, rng, classes, x, impure, depth=0):
        self.rng, self.classes, self.impure, self.depth = rng, classes, impure, depth
        self.members, self.lines, self.maps, self.shared = ["self.gain = 1.5"], [], [x], []

    def member(self, source):
        name = f"self.m{len(self.members)}"
        self.members.append(f"{name} = {source}")
        return name

    def new(self, source, like, channels=None, level=None, memory=None):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {source}")
        level = like.level if level is None else level
        self.maps.append(Map(name, channels or like.channels, level, memory or f"{id(self)}{name}"))
        return self.maps[-1]

    def pick(self, test=lambda other: True):
        return self.rng.choice([other for other in self.maps if test(other)] or [None])

    def partner(self, v):
        return self.pick(lambda other: other[1:3] == v[1:3])

    def writable(self, v):
        return v if v.memory != "input" or self.impure else self.conv(v)

    def conv(self, v, channels=None, stride=1, size=None):
        choice = self.rng.choice
        channels, size = channels or choice(WIDTHS), size or choice([1, 1, 3, 3, 5])
        groups = choice([g for g in (1, 1, 1, 2, channels) if not v.channels % g + channels % g])
        dilation = choice([1, 1, 1, 2])
        layer = self.member(
            f"nn.Conv2d({v.channels}, {channels}, {size}, {stride}, {size // 2 * dilation}, "
            f"{dilation}, {groups}, bias={choice([True, False])})"
        )
        if stride == 1:
            self.shared.append((layer, v.channels, channels))
        return self.new(f"{layer}({v})", v, channels, v.level + stride - 1)

    def norm(self, v, usual=False):
        c = v.channels
        kinds = [f"BatchNorm2d({c})"] * (30 if usual else 2) + [
            f"BatchNorm2d({c}, 0.1, affine=False)",
            f"BatchNorm2d({c}, track_running_stats=False)",
            f"GroupNorm({2 - c % 2}, {c})",
            f"InstanceNorm2d({c}, 0.01, affine=True)",
        ]
        layer = self.member("nn." + self.rng.choice(kinds))
        self.shared.append((layer, c, c))
        return self.new(f"{layer}({v})", v)

    def act(self, v):
        v = self.writable(v)
        if self.rng.random() < 0.7:
            layer = self.member("nn." + self.rng.choice(LAYERS))
            return self.new(f"{layer}({v})", v, memory=v.memory)
        forms = ["F.relu({})", "{}.relu_()", "{}.tanh()", "F.silu({}, True)", "{} * self.gain"]
        forms += ["{}.clamp(-1, 2)", "1 - {}", "{}.softmax(1)", "{}.contiguous()", "{}.flip(3)"]
        return self.new(self.rng.choice(forms).format(v), v, memory=v.memory)

    def unit(self, v, *arguments):
        v = self.conv(v, *arguments)
        v = self.norm(v, usual=True) if self.rng.random() < 0.8 else v
        return self.act(v) if self.rng.random() < 0.8 else v

    def residual(self, v):
        choice = self.rng.choice
        stride, channels = choice([1, 1, 2]) if v.level < 2 else 1, choice([v.channels, *WIDTHS])
        y = self.unit(v, None, 1, 1) if (bottleneck := choice([True, False])) else v
        y = self.norm(
            self.conv(self.unit(y, None, stride, 3), channels, 1, 3 - 2 * bottleneck), True
        )
        if y[1:3] != v[1:3]:
            v = self.norm(self.conv(v, channels, stride, 1), usual=True)
        form = choice(["{0} + {1}", "{1} + {0}", "{0}.add_({1})", "torch.add({0}, {1}, alpha=2)"])
        self.act(self.new(form.format(y, v), y, memory=y.memory))

    def combine(self, v):
        forms = ["{} + {}", "{} - 0.5 * {}", "{} * {}.sigmoid()", "torch.maximum({}, {})"]
        forms += ["torch.stack([{}, {}]).sum(0)", "torch.stack([{0}, {1}, {0}], 2).sum(-3)"]
        self.new(self.rng.choice(forms).format(v, self.partner(v)), v)

    def concatenate(self, v):
        parts = [v, self.unit(v), self.pick(lambda other: other.level == v.level)]
        parts = self.rng.sample(parts, self.rng.choice([2, 3]))
        source = f"torch.cat([{', '.join(map(str, parts))}], {self.rng.choice([1, -3])})"
        self.new(source, v, sum(part.channels for part in parts))

    def grow(self, v):
        """Concatenations of multiples of 8 channels, which are written in place if they can be."""
        choice, parts = self.rng.choice, [self.unit(v, 16)]
        if choice([True, False]):
            whole = parts.pop()
            parts += [
                self.new(f"{whole}[:, {i}:{i + 8}]", v, 8, memory=whole.memory) for i in (0, 8)
            ]
        for _ in range(self.rng.randint(1, 3)):
            last = self.norm(self.maps[-1], True) if choice([True, False]) else self.maps[-1]
            parts.append(self.unit(last, choice([8, 16])))
            chosen = choice([parts, parts, parts[::-1], parts[-2:], [*parts, parts[0]]])
            source = f"torch.cat([{', '.join(map(str, chosen))}], 1)"
            whole = self.new(source, v, sum(part.channels for part in chosen))
            parts = choice([parts, [whole]])

    def split(self, v):
        if (c := v.channels) >= 4:
            a = self.rng.randrange(2, c - 1)
            forms = [(f"{v}.split([{a}, {c - a}], 1)", a), (f"{v}[:, :{a}], {v}[:, {a}:]", a)]
            source, a = self.rng.choice([*forms, (f"{v}.chunk(2, 1)", (c + 1) // 2)])
            name = f"v{len(self.lines)}"
            self.lines.append(f"{name}a, {name}b = {source}")
            self.maps += [Map(f"{name}a", a, *v[2:]), Map(f"{name}b", c - a, *v[2:])]

    def reshape(self, v):
        forms = [
            "{0}.flatten(2).cumsum(2).mul(0.2).reshape({0}.shape)",
            "{0}.contiguous().view(len({0}), -1).tanh().view_as({0})",
            "{0}.transpose(2, 3).contiguous().transpose(2, 3)",
            "{0}.contiguous(memory_format=torch.channels_last)",
            "{0}.unsqueeze(2).squeeze(2)",
            "F.pad({0}, (1, 0, 0, 1))[:, :, 1:, :-1]",
            "{0} if {0}.shape[2] % 2 else -{0}",
        ]
        if v.channels % 2 == 0:
            forms.append("{0}.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)")
        self.new(self.rng.choice(forms).format(v), v, memory=v.memory)

    def overwrite(self, v):
        v = self.writable(self.pick())
        forms = ["{0}.mul_(0.5)", "{0}.flatten(1).relu_()", "{0}[:, 1:].neg_()", "{0} += 1"]
        forms += ["{0}[:, :, 0] = 0.25", "{0}.permute(0, 2, 3, 1)[..., 0].add_(1)"]
        other = self.pick(lambda other: other[1:3] == v[1:3] and other.memory != v.memory)
        forms += ["{0} += {1}", "{0} += {1}", "{0}[:, :1] = {1}[:, -1:]"] if other else []
        self.lines.append(self.rng.choice(forms).format(v, other))

    def reuse(self, v):
        if layers := [entry for entry in self.shared if entry[1] == v.channels]:
            layer, _, channels = self.rng.choice(layers)
            self.new(f"{layer}({v})", v, channels)

    def pool(self, v):
        forms = ["F.max_pool2d({}, 3, {}, 1)", "F.avg_pool2d({}, 3, {}, 1)"]
        if (stride := 2 if v.level < 2 else 1) == 2:
            forms += ["F.max_pool2d({}, 2, {}, ceil_mode=True)"]
        self.new(self.rng.choice(forms).format(v, stride), v, level=v.level + stride - 1)

    def upsample(self, v):
        if other := self.pick(lambda other: other.level == v.level - 1):
            crop, c = f"[:, :, : {other}.size(2), : {other}.size(3)]", v.channels
            doubled = f"F.interpolate({v}, scale_factor=2)"
            source = self.rng.choice(
                [
                    f"F.interpolate({v}, {other}.shape[2:], mode='bilinear')",
                    f"{doubled}{crop}",
                    f"{self.member(f'nn.Conv2d({c}, {c}, 3, 1, 1)')}({doubled}){crop}",
                    f"{self.member(f'nn.ConvTranspose2d({c}, {c}, 2, 2)')}({v}){crop}",
                ]
            )
            up = self.new(source, other, c)
            self.new(f"torch.cat([{up}, {other}], 1)", up, c + other.channels)

    def excite(self, v):
        c = v.channels
        between = self.rng.choice(LAYERS)
        two = f"nn.Sequential(nn.Conv2d({c}, 5, 1), nn.{between}, nn.Conv2d(5, {c}, 1))"
        layer = self.member(self.rng.choice([f"nn.Conv2d({c}, {c}, 1)", two]))
        mean = self.rng.choice([f"{v}.mean((2, 3), True)", f"F.adaptive_avg_pool2d({v}, 1)"])
        self.new(f"{v} * {layer}({mean}).sigmoid()", v)

    def linear(self, v):
        c, k = v.channels, self.rng.choice(WIDTHS)
        layers = self.member(f"nn.Sequential(nn.LayerNorm({c}, 0.01), nn.Linear({c}, {k}))")
        self.new(f"F.gelu({layers}({v}.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)", v, k)

    def padded(self, v):
        sides = self.rng.choice([(1, 1, 1, 1), (0, 2, 2, 0), (2, 0, 1, 1)])
        layer = self.member(f"nn.Conv2d({v.channels}, 8, 3)")
        self.new(f"{layer}(F.pad({v}, {sides}, value={self.rng.choice([0, 0, 1])}))", v, 8)

    def child(self, v):
        if self.depth < 2:
            x = v._replace(name="x")
            name, y = Writer(self.rng, self.classes, x, self.impure, self.depth + 1).write()
            self.new(f"{self.member(name + '()')}({v})", y, memory=y.memory)

    def effect(self, v):
        member, line = self.rng.choice(
            [
                ("self.calls = 0", "self.calls += 1"),
                ("self.kept = []", f"self.kept.append({v})"),
                ("self.last = None", f"self.last = {v}"),
                ("self.total = nn.Buffer(torch.zeros(()))", f"self.total += {v}.detach().std()"),
                ("", f"{v} = {v} * random.uniform(0.5, 1)"),
                ("", f"{v} = {v} + torch.rand((), dtype=torch.float32)"),
                ("", f"{v} = {v} / (1 + {v}.abs().max().item())"),
                ("", f"{self.maps[0]}.mul_(0.5)"),
            ]
        )
        self.members += [member] if member else []
        self.lines.append(line)

    def outputs(self):
        last, other = self.maps[-1], self.pick()
        head = f"{self.member(f'nn.Linear({last.channels}, 5)')}({last}.mean((2, 3)))"
        forms = [f"{last}"] * 3 + [f"{last}, {other}", f"{head}, {last}", f"{last}, {last}"]
        forms += [f"{{'a': {last}, 'b': [{other}, None]}}", f"{last}[:, 1:], {last}, {other}"]
        return self.rng.choice(forms)

    def write(self):
        """Appends the class's source to `classes`, and returns its name and its last map."""
        steps = [self.unit, self.unit, self.residual, self.residual, self.norm, self.act]
        steps += [self.combine, self.concatenate, self.split, self.reshape, self.overwrite]
        steps += [self.reuse, self.pool, self.upsample, self.excite, self.linear, self.child]
        steps += [self.grow, self.padded]
        steps += [self.effect] * 4 * self.impure
        first = self.rng.choices(steps, k=self.rng.randint(2, 4 if self.depth else 9))
        first.insert(self.rng.randrange(len(first) + 1), self.unit)
        for step in first:
            step(self.maps[-1] if self.rng.random() < 0.75 else self.pick())
        self.lines.append(f"return {self.maps[-1] if self.depth else self.outputs()}")
        name = f"Part{len(self.classes)}" if self.depth else "Model"
        members, lines = (
            textwrap.indent("\n".join(x), " " * 8) for x in (self.members, self.lines)
        )
        self.classes.append(
            f"class {name}(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
            f"{members}\n\n    def forward(self, x):\n{lines}\n"
        )
        return name, self.maps[-1]
