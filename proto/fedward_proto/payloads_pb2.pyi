from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Key(_message.Message):
    __slots__ = ("holder", "key", "signature")
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    holder: str
    key: bytes
    signature: bytes
    def __init__(self, holder: _Optional[str] = ..., key: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Encrypted(_message.Message):
    __slots__ = ("parts", "length", "exponent", "sites", "terms", "digits")
    PARTS_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    EXPONENT_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    DIGITS_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedScalarFieldContainer[bytes]
    length: int
    exponent: int
    sites: int
    terms: int
    digits: int
    def __init__(self, parts: _Optional[_Iterable[bytes]] = ..., length: _Optional[int] = ..., exponent: _Optional[int] = ..., sites: _Optional[int] = ..., terms: _Optional[int] = ..., digits: _Optional[int] = ...) -> None: ...

class Sealed(_message.Message):
    __slots__ = ("site", "block", "box")
    SITE_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    BOX_FIELD_NUMBER: _ClassVar[int]
    site: str
    block: str
    box: bytes
    def __init__(self, site: _Optional[str] = ..., block: _Optional[str] = ..., box: _Optional[bytes] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("study", "run", "task", "block", "round", "weights", "intercept", "sizes", "key", "sums", "screening", "sealed", "prevalence", "summary", "history", "rounds", "step", "linear_only", "centre", "threshold", "abandoned", "baseline", "given")
    class SizesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class SumsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Encrypted
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Encrypted, _Mapping]] = ...) -> None: ...
    STUDY_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    INTERCEPT_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SUMS_FIELD_NUMBER: _ClassVar[int]
    SCREENING_FIELD_NUMBER: _ClassVar[int]
    SEALED_FIELD_NUMBER: _ClassVar[int]
    PREVALENCE_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    LINEAR_ONLY_FIELD_NUMBER: _ClassVar[int]
    CENTRE_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    ABANDONED_FIELD_NUMBER: _ClassVar[int]
    BASELINE_FIELD_NUMBER: _ClassVar[int]
    GIVEN_FIELD_NUMBER: _ClassVar[int]
    study: str
    run: str
    task: str
    block: str
    round: int
    weights: bytes
    intercept: float
    sizes: _containers.ScalarMap[str, float]
    key: Key
    sums: _containers.MessageMap[str, Encrypted]
    screening: str
    sealed: _containers.RepeatedCompositeFieldContainer[Sealed]
    prevalence: float
    summary: str
    history: bytes
    rounds: int
    step: int
    linear_only: bool
    centre: float
    threshold: float
    abandoned: _containers.RepeatedScalarFieldContainer[str]
    baseline: _containers.RepeatedScalarFieldContainer[float]
    given: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, study: _Optional[str] = ..., run: _Optional[str] = ..., task: _Optional[str] = ..., block: _Optional[str] = ..., round: _Optional[int] = ..., weights: _Optional[bytes] = ..., intercept: _Optional[float] = ..., sizes: _Optional[_Mapping[str, float]] = ..., key: _Optional[_Union[Key, _Mapping]] = ..., sums: _Optional[_Mapping[str, Encrypted]] = ..., screening: _Optional[str] = ..., sealed: _Optional[_Iterable[_Union[Sealed, _Mapping]]] = ..., prevalence: _Optional[float] = ..., summary: _Optional[str] = ..., history: _Optional[bytes] = ..., rounds: _Optional[int] = ..., step: _Optional[int] = ..., linear_only: _Optional[bool] = ..., centre: _Optional[float] = ..., threshold: _Optional[float] = ..., abandoned: _Optional[_Iterable[str]] = ..., baseline: _Optional[_Iterable[float]] = ..., given: _Optional[_Iterable[float]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("refusal", "allows_exact", "size", "key", "encrypted", "sum", "sealed", "history", "no_budget", "latest", "gave_exact")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    ALLOWS_EXACT_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    ENCRYPTED_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    SEALED_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    NO_BUDGET_FIELD_NUMBER: _ClassVar[int]
    LATEST_FIELD_NUMBER: _ClassVar[int]
    GAVE_EXACT_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    allows_exact: bool
    size: float
    key: Key
    encrypted: Encrypted
    sum: bytes
    sealed: _containers.RepeatedCompositeFieldContainer[Sealed]
    history: bytes
    no_budget: bool
    latest: Request
    gave_exact: bool
    def __init__(self, refusal: _Optional[str] = ..., allows_exact: _Optional[bool] = ..., size: _Optional[float] = ..., key: _Optional[_Union[Key, _Mapping]] = ..., encrypted: _Optional[_Union[Encrypted, _Mapping]] = ..., sum: _Optional[bytes] = ..., sealed: _Optional[_Iterable[_Union[Sealed, _Mapping]]] = ..., history: _Optional[bytes] = ..., no_budget: _Optional[bool] = ..., latest: _Optional[_Union[Request, _Mapping]] = ..., gave_exact: _Optional[bool] = ...) -> None: ...
