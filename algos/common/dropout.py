"""What the attention algorithms answer to dropout."""

from ...opr.algorithm import Unavailable

NO_DROPOUT = Unavailable("it does not apply dropout")
