"""Random schemas with mappings that fit them, and random bytes in those schemas.

The bytes are written here, as fastavro never splits an array into blocks or repeats a map's key.
"""

import itertools
import math
import struct

from tests.codecs.topics import NOW_MS

TEXTS = [
    "",
    "a",
    "b",
    "name",
    "value",
    "scale",
    "click",
    "7",
    "naïve",
    "東京",
    "🙂",
    "a.b",
    "a|\\",
    "x" * 200,
]
ROLES = ["id", "time", "label", "weight", "incumbent", "propensity", "group"]
SCALARS = ["boolean", "int", "long", "float", "double", "string", "bytes"]


def long(number):
    bits, out = (number << 1) ^ (number >> 63), bytearray()
    while bits >= 128:
        out.append(bits & 127 | 128)
        bits >>= 7
    return bytes([*out, bits])


def text(content):
    content = content.encode() if isinstance(content, str) else content
    return long(len(content)) + content


class RandomTopic:
    def __init__(self, rng):
        self.rng = rng
        self._numbers = itertools.count()
        self._named = {}
        self.settings = {"fields": [], "categorical": []}
        fields = [(f"f{place}", self._type(3)) for place in range(rng.randint(1, 5))]
        for name, node in fields:
            if rng.random() < 0.8 or not (self.settings["fields"] or self.settings["categorical"]):
                self._list({"path": ".".join([name, *self._path(node)])})
        for number in range(rng.choice([0, 0, 1, 2])):
            keys, values = self._maybe(rng.choice(["int", "long", "string"])), self._maybe(self._scalar())
            fields += [(f"k{number}", self._parallel(keys)), (f"v{number}", self._parallel(values))]
            self._list({"path": f"v{number}", "keyed_by": f"k{number}"})
        if rng.random() < 0.3:
            entries = [self._maybe(rng.choice(["float", "double", "int", self._scalar()])) for _ in "01"]
            fields += [(f"e{side}", self._maybe(self._parallel(entries[side]))) for side in (0, 1)]
            self.settings["fields"].append({"dot": ["e0", "e1"]})
        # Inserting keeps the order of the others, in which each type is defined before it is used again.
        for field in self._roles():
            fields.insert(rng.randint(0, len(fields)), field)
        if fields[-1][0].startswith("v") and rng.random() < 0.5:
            fields.insert(0, fields.pop())
        self.copy = []
        self.schema = self._record(self._shaped(fields) if rng.random() < 0.5 else fields)

    def message(self):
        self._parallel_length = self.rng.randint(0, 4)
        return self._bytes(self.schema, 0)

    def _shaped(self, fields):
        """Adds conditions, parts of a time, copies and parts of the id, and may explode some fields."""
        rng, settings = self.rng, self.settings
        kind = rng.choice([self._enum(), "string", "boolean", {"type": "int", "near": 6}, self._scalar()])
        unit = rng.choice([1e-3, 1, 1e3, 1e6])
        when = rng.choice(
            [{"type": "string", "iso": True}, {"type": rng.choice(["long", "double"]), "about": unit}]
        )
        extra = {"kind": kind, "when": when, "part": rng.choice(["string", "int"]), "copy": self._scalar()}
        for name, node in extra.items():
            fields.insert(rng.randint(0, len(fields)), (name, self._maybe(node)))
        moved = {name for name, _ in fields if rng.random() < 0.4} if rng.random() < 0.7 else set()
        moved |= {f"v{name[1:]}" for name in moved if name in ("k0", "k1")}

        def path(old):
            return f"items.{old}" if old.partition(".")[0] in moved else old

        zone = rng.choice(["UTC", "Europe/Oslo", "Australia/Lord_Howe", "America/St_Johns"])
        parts = rng.sample(["hour", "weekday", "day", "month"], rng.randint(1, 4))
        settings["fields"].append(
            {"path": rng.choice(["when"] * 4 + ["@timestamp"]), "parts": parts, "zone": zone}
        )
        for field in settings["fields"] + settings["categorical"]:
            field |= {key: path(field[key]) for key in ("path", "keyed_by") if key in field}
            if "dot" in field:
                field["dot"] = list(map(path, field["dot"]))
        settings |= {role: path(settings[role]) for role in ROLES if role in settings}
        settings["id"] = [settings.get("id", "@key"), *[path("part")] * rng.randint(0, 1)]
        self.copy = rng.sample([path("copy"), path("part"), path("kind"), "@type"], rng.randint(0, 3))
        if rng.random() < 0.5:
            settings["where"] = {path("kind"): ["click", "buy", "7", "true", *TEXTS[:7]]}
        if not moved:
            return fields
        settings["explode"] = "items"
        settings["id"].append("@index")
        if rng.random() < 0.5:
            self._list({"path": "@index"})
        item = self._record([field for field in fields if field[0] in moved])
        fields = [field for field in fields if field[0] not in moved]
        fields.insert(rng.randint(0, len(fields)), ("items", self._maybe({"type": "array", "items": item})))
        return fields

    def _list(self, field):
        if self.rng.random() < 0.3:
            field["name"] = self.rng.choice(["", "renamed", "é"])
        if field["path"][0] == "f" and self.rng.random() < 0.15:
            field["tokens"] = "words"
        self.settings["categorical" if self.rng.random() < 0.3 else "fields"].append(field)

    def _roles(self):
        rng = self.rng
        self.time_unit, scale = rng.choice([("s", 1e-3), ("ms", 1), ("us", 10**3), ("ns", 10**6)])
        time = {"type": rng.choice(["long", "long", "double"]), "near": NOW_MS * scale}
        if self.time_unit != "s" and rng.random() < 0.4:
            unit = {"ms": "millis", "us": "micros", "ns": "nanos"}[self.time_unit]
            time |= {"type": "long", "logicalType": f"timestamp-{unit}"}
        elif rng.random() < 0.3:
            time = {"type": "string", "iso": True}
        else:
            self.settings["time_unit"] = self.time_unit
        label = {"type": rng.choice(["int", "double", "float", "boolean"]), "near": 0}
        if rng.random() < 0.3:
            label = rng.choice(["string", self._enum(), {"type": "int", "near": 6}])
            self.settings["positive"] = ["click", "7"]
        nodes = {
            "id": rng.choice(["string", "long", self._fixed()]),
            "time": time,
            "label": label,
            "weight": {"type": rng.choice(["int", "float"]), "near": 1},
            "incumbent": {"type": "double", "near": 0},
            "propensity": {"type": rng.choice(["double", "float"]), "near": 0},
            "group": rng.choice(["string", "long", "bytes"]),
        }
        for role, node in nodes.items():
            if role != "label" and rng.random() < 0.3:
                continue
            node, self.settings[role] = self._maybe(node), role
            if rng.random() < 0.2:
                node, self.settings[role] = self._maybe(self._record([("in", node)])), f"{role}.in"
            elif rng.random() < 0.1:
                node, self.settings[role] = {"type": "map", "values": node}, f"{role}.a"
            yield role, node

    def _maybe(self, node):
        if isinstance(node, list) or self.rng.random() < 0.7:
            return node
        return self.rng.choice([["null", node], [node, "null"]])

    def _name(self, node):
        node["name"] = f"random.T{next(self._numbers)}"
        self._named[node["name"]] = node
        return node

    def _record(self, fields):
        return self._name(
            {"type": "record", "fields": [{"name": name, "type": node} for name, node in fields]}
        )

    def _enum(self):
        return self._name({"type": "enum", "symbols": ["view", "click", "buy"]})

    def _fixed(self):
        uuid = {"size": 16, "logicalType": "uuid"}
        return self._name({"type": "fixed"} | self.rng.choice([{"size": 1}, {"size": 3}, {"size": 16}, uuid]))

    def _parallel(self, items):
        return {"type": "array", "items": items, "parallel": True}

    def _scalar(self):
        decimal = {
            "type": "bytes",
            "logicalType": "decimal",
            "precision": self.rng.choice([4, 20]),
            "scale": 2,
        }
        big = {"type": "bytes", "logicalType": "big-decimal"}
        scaled = [("scale", self._maybe({"type": "int", "near": 1})), ("value", "bytes")]
        named = [self._enum(), self._fixed(), self._record(self.rng.sample(scaled, 2))]
        return self.rng.choice([*SCALARS, "double", "string", decimal, big, *named])

    def _type(self, depth):
        rng = self.rng
        kinds = ["scalar"] * 3 + ["array", "map", "record", "union", "pairs", "chain", "twins"] * (depth > 0)
        match rng.choice(kinds):
            case "array":
                node = {"type": "array", "items": self._type(depth - 1)}
            case "map":
                node = {"type": "map", "values": self._type(depth - 1)}
            case "record":
                node = self._record([(name, self._type(depth - 1)) for name in "abc"[: rng.randint(1, 3)]])
            case "union":
                node = [*rng.sample([*SCALARS, "null"], 3), self._record([("a", self._type(depth - 1))])]
                rng.shuffle(node)
            case "pairs":
                key = rng.choice(
                    [("name", "string"), ("index", "int"), ("key", self._enum()), ("key", ["int", "string"])]
                )
                fields = [(key[0], self._maybe(key[1])), ("value", self._type(depth - 2)), ("a", "int")]
                node = {"type": "array", "items": self._record(rng.sample(fields, 3))}
            case "chain":
                node = self._record([("a", self._scalar()), ("b", None)])
                node["fields"][1]["type"] = ["null", node["name"]]
            case "twins":
                first = self._record([("a", self._type(depth - 1))])
                node = self._record([("a", first), ("b", first["name"])])
            case _:
                node = self._scalar()
        return self._maybe(node)

    def _resolved(self, node):
        node = self._named.get(node, node) if isinstance(node, str) else node
        return {"type": node} if isinstance(node, str) else node

    def _path(self, node):
        node = self._resolved(node)
        if self.rng.random() < 0.3:
            return []
        if isinstance(node, list):
            return self._path(self.rng.choice(node))
        if node["type"] == "record":
            field = self.rng.choice(node["fields"])
            return [field["name"], *self._path(field["type"])]
        if node["type"] == "map":
            return ["a", *self._path(node["values"])]
        return self._path(node["items"]) if node["type"] == "array" else []

    def _bytes(self, node, depth):
        rng, node = self.rng, self._resolved(node)
        if isinstance(node, list):
            branch = rng.choices(range(len(node)), [1 + depth**2 if part == "null" else 20 for part in node])[
                0
            ]
            return long(branch) + self._bytes(node[branch], depth)
        match node["type"]:
            case "record":
                return b"".join(self._bytes(field["type"], depth + 1) for field in node["fields"])
            case "array":
                count = (
                    self._parallel_length if "parallel" in node and rng.random() < 0.97 else rng.randint(0, 3)
                )
                return self._blocks([self._bytes(node["items"], depth + 1) for _ in range(count)])
            case "map":
                keys = rng.sample(TEXTS, rng.randint(0, 3)) + ["a"] * (rng.random() < 0.3)
                return self._blocks([text(key) + self._bytes(node["values"], depth + 1) for key in keys])
        return self._scalar_bytes(node)

    def _blocks(self, items):
        cut, out = self.rng.randint(0, len(items)), b""
        for block in filter(None, (items[:cut], items[cut:])):
            content = b"".join(block)
            out += (
                long(len(block)) + content if self.rng.random() < 0.7 else long(-len(block)) + text(content)
            )
        return out + long(0)

    def _scalar_bytes(self, node):
        rng, wild = self.rng, self.rng.random() < 0.02
        if "about" in node:
            node = node | {"near": rng.choice([0, *[rng.uniform(1e11, 4.2e12)] * 9]) * node["about"]}
        match node["type"]:
            case "null":
                return b""
            case "boolean":
                return bytes([rng.randint(0, 1)])
            case "enum":
                return long(rng.randrange(3))
            case "fixed":
                return rng.randbytes(node["size"])
            case "bytes" if node.get("logicalType") == "big-decimal":
                scale = rng.randint(-30, 30) if wild else rng.randint(-3, 6)
                return text(text(rng.randbytes(rng.choice([1, 2, 4, 6, 9]))) + long(scale))
            case "string" if "iso" in node:
                day = rng.choice([1, 15, 28, 28, 29, 31])
                date = f"{rng.randint(1996, 2004)}-{rng.randint(1, 12):02}-{day:02}"
                clock = ":".join(f"{rng.randint(0, most):02}" for most in (24, 60, 60))
                fraction = rng.choice(["", ".5", ".250", ".999999", ".123456789"])
                zone = rng.choice(["", "Z", "Z", "+05:30", "-11:00", "+0100"])
                return text(f"{date}{rng.choice('T ')}{clock}{fraction}{zone}")
            case "string":
                return text(rng.choice(TEXTS))
            case "bytes":
                return text(rng.randbytes(rng.choice([9, 129] if wild else [0, 1, 1, 2])))
            case "int" | "long":
                usual = int(node["near"]) + rng.randint(0, 1) if "near" in node else rng.randint(0, 300)
                return long(rng.choice([-1, -(2**63), 2**63 - 1, 2**62, 2**62 - 1]) if wild else usual)
        usual = node["near"] + rng.random() if "near" in node else rng.gauss(0, 100)
        extremes = [math.nan, math.inf, -1.0, 0.0, 3e38, 1e-44] + [1e300] * (node["type"] == "double")
        return struct.pack("<f" if node["type"] == "float" else "<d", rng.choice(extremes) if wild else usual)


def corrupted(payload, rng):
    at = rng.randrange(len(payload))
    return rng.choice(
        [
            payload[:at],
            payload[:at] + payload[at + 1 :],
            payload[:at] + rng.randbytes(1) + payload[at:],
            payload[:at] + rng.randbytes(1) + payload[at + 1 :],
            payload[:at] + bytes([payload[at] ^ 1 << rng.randrange(8)]) + payload[at + 1 :],
            payload[:at] + long(rng.choice([2**62, -(2**63), 2**31, -1, 2**63 - 1])) + payload[at + 1 :],
            payload[:at] + b"\xff" * rng.randint(1, 12) + payload[at:],
            rng.randbytes(at),
        ]
    )
