"""Users' functions: captured at the call, identified by what they do, and loaded on a node."""

from herds_proto.code.capturing import capture, check_captures
from herds_proto.code.loading import Loaded, load
from herds_proto.code.model import Code, Registered

__all__ = ["Code", "Loaded", "Registered", "capture", "check_captures", "load"]
