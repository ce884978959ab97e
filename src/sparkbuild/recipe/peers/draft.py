"""One of our recipes in the making, with what went wrong and what was left behind."""

from dataclasses import dataclass, field, replace

from sparkbuild.errors import Problem, RecipeError
from sparkbuild.recipe.document import Node, Place
from sparkbuild.recipe.lockfile import Lock


@dataclass
class Draft:
    root: Node
    lock: Lock  # Of the stack that it extends.
    problems: list[Problem]
    notices: list[Problem] = field(default_factory=list)

    def section(self, *path: str, at: Place | None = None) -> dict[str, Node]:
        node = self.root
        for key in path:
            place = at or node.place
            node = node.items.setdefault(key, Node({}, place, place))
        return node.items

    def find(self, *path: str) -> Node | None:
        return self.root.nearest(*path[:-1]).items.get(path[-1])

    def put(self, path: tuple[str, ...], node: Node, key_place: Place | None = None) -> None:
        self.section(*path[:-1], at=node.place)[path[-1]] = replace(
            node, key_place=key_place or node.key_place
        )

    def add(self, path: tuple[str, ...], node: Node) -> None:
        section = self.section(*path[:-1], at=node.place)
        section.setdefault(path[-1], Node([], node.place, node.place)).elements.append(node)

    def mistake(self, place: Place, message: str, suggestion: str) -> None:
        self.problems.append(place.problem(message, suggestion))

    def notice(self, place: Place, message: str, suggestion: str = "") -> None:
        self.notices.append(place.problem(message, suggestion))


def text_at(place: Place, text: str, plain: bool = False) -> Node:
    return Node(text, place, place, plain)


def refusal(place: Place, message: str, suggestion: str) -> RecipeError:
    return RecipeError([place.problem(message, suggestion)])
