"""A task is a set of subjects, a target and a kind.

Targets are passed as one ``[subject, task]`` array that is NaN outside a task. A binary target is 1 for a case and
0 for a control, and a multiclass task has such a column for each class.
Behaviour that depends on the kind is implemented by the subclasses of ``Kind``.
"""

from neuromtl.tasks.kind import Kind as Kind
from neuromtl.tasks.task import KINDS as KINDS
from neuromtl.tasks.task import Task as Task
from neuromtl.tasks.task import apply_link as apply_link
from neuromtl.tasks.task import group_by_kind as group_by_kind
from neuromtl.tasks.task import group_by_name as group_by_name
