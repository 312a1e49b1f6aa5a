from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ListPodResourcesResponse(_message.Message):
    __slots__ = ("pods",)
    class Pod(_message.Message):
        __slots__ = ("name", "namespace", "containers")
        NAME_FIELD_NUMBER: _ClassVar[int]
        NAMESPACE_FIELD_NUMBER: _ClassVar[int]
        CONTAINERS_FIELD_NUMBER: _ClassVar[int]
        name: str
        namespace: str
        containers: _containers.RepeatedCompositeFieldContainer[ListPodResourcesResponse.Container]
        def __init__(self, name: _Optional[str] = ..., namespace: _Optional[str] = ..., containers: _Optional[_Iterable[_Union[ListPodResourcesResponse.Container, _Mapping]]] = ...) -> None: ...
    class Container(_message.Message):
        __slots__ = ("devices",)
        DEVICES_FIELD_NUMBER: _ClassVar[int]
        devices: _containers.RepeatedCompositeFieldContainer[ListPodResourcesResponse.Devices]
        def __init__(self, devices: _Optional[_Iterable[_Union[ListPodResourcesResponse.Devices, _Mapping]]] = ...) -> None: ...
    class Devices(_message.Message):
        __slots__ = ("resource_name", "ids")
        RESOURCE_NAME_FIELD_NUMBER: _ClassVar[int]
        IDS_FIELD_NUMBER: _ClassVar[int]
        resource_name: str
        ids: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, resource_name: _Optional[str] = ..., ids: _Optional[_Iterable[str]] = ...) -> None: ...
    PODS_FIELD_NUMBER: _ClassVar[int]
    pods: _containers.RepeatedCompositeFieldContainer[ListPodResourcesResponse.Pod]
    def __init__(self, pods: _Optional[_Iterable[_Union[ListPodResourcesResponse.Pod, _Mapping]]] = ...) -> None: ...

class UndecodedResponse(_message.Message):
    __slots__ = ("pods",)
    class Pod(_message.Message):
        __slots__ = ("name", "namespace", "containers")
        NAME_FIELD_NUMBER: _ClassVar[int]
        NAMESPACE_FIELD_NUMBER: _ClassVar[int]
        CONTAINERS_FIELD_NUMBER: _ClassVar[int]
        name: str
        namespace: str
        containers: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, name: _Optional[str] = ..., namespace: _Optional[str] = ..., containers: _Optional[_Iterable[bytes]] = ...) -> None: ...
    PODS_FIELD_NUMBER: _ClassVar[int]
    pods: _containers.RepeatedCompositeFieldContainer[UndecodedResponse.Pod]
    def __init__(self, pods: _Optional[_Iterable[_Union[UndecodedResponse.Pod, _Mapping]]] = ...) -> None: ...
