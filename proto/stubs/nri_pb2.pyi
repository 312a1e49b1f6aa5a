from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Event(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NO_EVENT: _ClassVar[Event]
    CREATE: _ClassVar[Event]
    POST_START: _ClassVar[Event]
    UPDATE: _ClassVar[Event]
    STOP: _ClassVar[Event]
    REMOVE: _ClassVar[Event]
NO_EVENT: Event
CREATE: Event
POST_START: Event
UPDATE: Event
STOP: Event
REMOVE: Event

class Registration(_message.Message):
    __slots__ = ("name", "index")
    NAME_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    name: str
    index: str
    def __init__(self, name: _Optional[str] = ..., index: _Optional[str] = ...) -> None: ...

class ConfigureRequest(_message.Message):
    __slots__ = ("runtime_name", "runtime_version")
    RUNTIME_NAME_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_VERSION_FIELD_NUMBER: _ClassVar[int]
    runtime_name: str
    runtime_version: str
    def __init__(self, runtime_name: _Optional[str] = ..., runtime_version: _Optional[str] = ...) -> None: ...

class ConfigureResponse(_message.Message):
    __slots__ = ("events",)
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    events: int
    def __init__(self, events: _Optional[int] = ...) -> None: ...

class Pod(_message.Message):
    __slots__ = ("id", "name", "uid", "namespace")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    uid: str
    namespace: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., uid: _Optional[str] = ..., namespace: _Optional[str] = ...) -> None: ...

class Resources(_message.Message):
    __slots__ = ("cpu",)
    class Signed(_message.Message):
        __slots__ = ("value",)
        VALUE_FIELD_NUMBER: _ClassVar[int]
        value: int
        def __init__(self, value: _Optional[int] = ...) -> None: ...
    class Unsigned(_message.Message):
        __slots__ = ("value",)
        VALUE_FIELD_NUMBER: _ClassVar[int]
        value: int
        def __init__(self, value: _Optional[int] = ...) -> None: ...
    class Cpu(_message.Message):
        __slots__ = ("quota", "period", "cpus", "mems")
        QUOTA_FIELD_NUMBER: _ClassVar[int]
        PERIOD_FIELD_NUMBER: _ClassVar[int]
        CPUS_FIELD_NUMBER: _ClassVar[int]
        MEMS_FIELD_NUMBER: _ClassVar[int]
        quota: Resources.Signed
        period: Resources.Unsigned
        cpus: str
        mems: str
        def __init__(self, quota: _Optional[_Union[Resources.Signed, _Mapping]] = ..., period: _Optional[_Union[Resources.Unsigned, _Mapping]] = ..., cpus: _Optional[str] = ..., mems: _Optional[str] = ...) -> None: ...
    CPU_FIELD_NUMBER: _ClassVar[int]
    cpu: Resources.Cpu
    def __init__(self, cpu: _Optional[_Union[Resources.Cpu, _Mapping]] = ...) -> None: ...

class Hook(_message.Message):
    __slots__ = ("path", "args", "env")
    PATH_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    ENV_FIELD_NUMBER: _ClassVar[int]
    path: str
    args: _containers.RepeatedScalarFieldContainer[str]
    env: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, path: _Optional[str] = ..., args: _Optional[_Iterable[str]] = ..., env: _Optional[_Iterable[str]] = ...) -> None: ...

class Hooks(_message.Message):
    __slots__ = ("create_runtime",)
    CREATE_RUNTIME_FIELD_NUMBER: _ClassVar[int]
    create_runtime: _containers.RepeatedCompositeFieldContainer[Hook]
    def __init__(self, create_runtime: _Optional[_Iterable[_Union[Hook, _Mapping]]] = ...) -> None: ...

class Container(_message.Message):
    __slots__ = ("id", "pod_id", "name", "state", "hooks", "linux")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[Container.State]
        CREATED: _ClassVar[Container.State]
        PAUSED: _ClassVar[Container.State]
        RUNNING: _ClassVar[Container.State]
        STOPPED: _ClassVar[Container.State]
    UNKNOWN: Container.State
    CREATED: Container.State
    PAUSED: Container.State
    RUNNING: Container.State
    STOPPED: Container.State
    class Linux(_message.Message):
        __slots__ = ("resources",)
        RESOURCES_FIELD_NUMBER: _ClassVar[int]
        resources: Resources
        def __init__(self, resources: _Optional[_Union[Resources, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    POD_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    HOOKS_FIELD_NUMBER: _ClassVar[int]
    LINUX_FIELD_NUMBER: _ClassVar[int]
    id: str
    pod_id: str
    name: str
    state: Container.State
    hooks: Hooks
    linux: Container.Linux
    def __init__(self, id: _Optional[str] = ..., pod_id: _Optional[str] = ..., name: _Optional[str] = ..., state: _Optional[_Union[Container.State, str]] = ..., hooks: _Optional[_Union[Hooks, _Mapping]] = ..., linux: _Optional[_Union[Container.Linux, _Mapping]] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("container_id", "linux", "ignore_failure")
    class Linux(_message.Message):
        __slots__ = ("resources",)
        RESOURCES_FIELD_NUMBER: _ClassVar[int]
        resources: Resources
        def __init__(self, resources: _Optional[_Union[Resources, _Mapping]] = ...) -> None: ...
    CONTAINER_ID_FIELD_NUMBER: _ClassVar[int]
    LINUX_FIELD_NUMBER: _ClassVar[int]
    IGNORE_FAILURE_FIELD_NUMBER: _ClassVar[int]
    container_id: str
    linux: Update.Linux
    ignore_failure: bool
    def __init__(self, container_id: _Optional[str] = ..., linux: _Optional[_Union[Update.Linux, _Mapping]] = ..., ignore_failure: _Optional[bool] = ...) -> None: ...

class SynchronizeRequest(_message.Message):
    __slots__ = ("pods", "containers", "more")
    PODS_FIELD_NUMBER: _ClassVar[int]
    CONTAINERS_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    pods: _containers.RepeatedCompositeFieldContainer[Pod]
    containers: _containers.RepeatedCompositeFieldContainer[Container]
    more: bool
    def __init__(self, pods: _Optional[_Iterable[_Union[Pod, _Mapping]]] = ..., containers: _Optional[_Iterable[_Union[Container, _Mapping]]] = ..., more: _Optional[bool] = ...) -> None: ...

class SynchronizeResponse(_message.Message):
    __slots__ = ("updates", "more")
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    updates: _containers.RepeatedCompositeFieldContainer[Update]
    more: bool
    def __init__(self, updates: _Optional[_Iterable[_Union[Update, _Mapping]]] = ..., more: _Optional[bool] = ...) -> None: ...

class ContainerRequest(_message.Message):
    __slots__ = ("pod", "container", "resources")
    POD_FIELD_NUMBER: _ClassVar[int]
    CONTAINER_FIELD_NUMBER: _ClassVar[int]
    RESOURCES_FIELD_NUMBER: _ClassVar[int]
    pod: Pod
    container: Container
    resources: Resources
    def __init__(self, pod: _Optional[_Union[Pod, _Mapping]] = ..., container: _Optional[_Union[Container, _Mapping]] = ..., resources: _Optional[_Union[Resources, _Mapping]] = ...) -> None: ...

class CreateResponse(_message.Message):
    __slots__ = ("adjust",)
    class Adjustment(_message.Message):
        __slots__ = ("hooks", "linux")
        HOOKS_FIELD_NUMBER: _ClassVar[int]
        LINUX_FIELD_NUMBER: _ClassVar[int]
        hooks: Hooks
        linux: CreateResponse.Linux
        def __init__(self, hooks: _Optional[_Union[Hooks, _Mapping]] = ..., linux: _Optional[_Union[CreateResponse.Linux, _Mapping]] = ...) -> None: ...
    class Linux(_message.Message):
        __slots__ = ("resources",)
        RESOURCES_FIELD_NUMBER: _ClassVar[int]
        resources: Resources
        def __init__(self, resources: _Optional[_Union[Resources, _Mapping]] = ...) -> None: ...
    ADJUST_FIELD_NUMBER: _ClassVar[int]
    adjust: CreateResponse.Adjustment
    def __init__(self, adjust: _Optional[_Union[CreateResponse.Adjustment, _Mapping]] = ...) -> None: ...

class UpdateResponse(_message.Message):
    __slots__ = ("updates",)
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    updates: _containers.RepeatedCompositeFieldContainer[Update]
    def __init__(self, updates: _Optional[_Iterable[_Union[Update, _Mapping]]] = ...) -> None: ...

class StateChange(_message.Message):
    __slots__ = ("event", "pod", "container")
    EVENT_FIELD_NUMBER: _ClassVar[int]
    POD_FIELD_NUMBER: _ClassVar[int]
    CONTAINER_FIELD_NUMBER: _ClassVar[int]
    event: Event
    pod: Pod
    container: Container
    def __init__(self, event: _Optional[_Union[Event, str]] = ..., pod: _Optional[_Union[Pod, _Mapping]] = ..., container: _Optional[_Union[Container, _Mapping]] = ...) -> None: ...
