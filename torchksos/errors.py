"""The errors that the library raises for well-formed input."""


class Error(Exception):
    """Base of every error that is particular to torchksos."""


class InfeasibleError(Error):
    """No function of the kernel meets all the constraints."""


class UnboundedError(Error):
    """The objective has no lower bound."""


class SolverError(Error):
    """The solver gave no answer that passes the checks."""


class EstimateError(Error):
    """The program was solved, but the data contradict the resulting estimate."""


class CoveringError(Error):
    """The covering is so coarse that its margin leaves no function, or only a constant."""


class OutsideDomainError(Error):
    """A query lies where no extension of the fit keeps its constraints."""


class TooLargeError(Error):
    """The program is past a stated size limit."""


class UnsupportedError(Error, ValueError):
    """The kernel or the method cannot serve a constraint."""
