"""The fields that we use of Waymo's protobuf messages, under their official names and numbers.

The classes live in a pool of their own, so they can be loaded beside the official package. Enums are declared
as int32, which is the same on the wire. `Objects` can be written as well as read.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# A field is "type name number [default]"; a type that ends in [] repeats.
_MESSAGES = {
    "Transform": ["double[] transform 1"],
    "MatrixShape": ["int32[] dims 1"],
    # Packed floats are their raw little-endian bytes on the wire, which NumPy can view without a copy.
    "MatrixFloat": ["bytes data 1", "MatrixShape shape 2"],
    "MatrixInt32": ["int32[] data 1", "MatrixShape shape 2"],
    "CameraCalibration": [
        "int32 name 1",
        "double[] intrinsic 2",
        "Transform extrinsic 3",
        "int32 width 4",
        "int32 height 5",
    ],
    "LaserCalibration": [
        "int32 name 1",
        "double[] beam_inclinations 2",
        "double beam_inclination_min 3",
        "double beam_inclination_max 4",
        "Transform extrinsic 5",
    ],
    "Context": [
        "string name 1",
        "CameraCalibration[] camera_calibrations 2",
        "LaserCalibration[] laser_calibrations 3",
    ],
    "RangeImage": [
        "bytes range_image_compressed 2",
        "bytes range_image_pose_compressed 4",
        "bytes segmentation_label_compressed 6",
    ],
    "Laser": ["int32 name 1", "RangeImage ri_return1 2", "RangeImage ri_return2 3"],
    "CameraImage": ["int32 name 1", "bytes image 2", "Transform pose 3"],
    "Box": [
        "double center_x 1",
        "double center_y 2",
        "double center_z 3",
        "double width 4",
        "double length 5",
        "double height 6",
        "double heading 7",
    ],
    "Label": ["Box box 1", "int32 type 3", "string id 4", "int32 num_lidar_points_in_box 7"],
    "CameraLabels": ["int32 name 1", "Label[] labels 2"],
    "Frame": [
        "Context context 1",
        "int64 timestamp_micros 2",
        "Transform pose 3",
        "CameraImage[] images 4",
        "Laser[] lasers 5",
        "Label[] laser_labels 6",
        "CameraLabels[] projected_lidar_labels 9",
    ],
    "Object": [
        "Label object 1",
        "float score 2 1",
        "bool overlap_with_nlz 3",
        "string context_name 4",
        "int64 frame_timestamp_micros 5",
    ],
    "Objects": ["Object[] objects 1"],
}


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="waymo.proto", package="waymo", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for kind, name, number, *default in map(str.split, fields):
            field = message.field.add(name=name, number=int(number))
            field.label = field.LABEL_REPEATED if kind.endswith("[]") else field.LABEL_OPTIONAL
            kind = kind.removesuffix("[]")
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".waymo.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            if default:
                field.default_value = default[0]
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"waymo.{name}"))
        for name in _MESSAGES
    }


_CLASSES = _build()
Frame = _CLASSES["Frame"]
MatrixFloat = _CLASSES["MatrixFloat"]
MatrixInt32 = _CLASSES["MatrixInt32"]
Objects = _CLASSES["Objects"]

# The fields of a `Box` message, in the order of our boxes.
BOX_FIELDS = ("center_x", "center_y", "center_z", "length", "width", "height", "heading")
