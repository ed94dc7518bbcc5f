"""Fill Waymo's messages from a made-up scene. The caller passes the classes: ours, or the official ones."""

import zlib

from tests.reference.waymo_scene import IMAGE_SIZE, detect


def _fill_label(label, kind, box):
    label.type = kind
    target = label.box
    target.center_x, target.center_y, target.center_z = box[:3]
    target.length, target.width, target.height, target.heading = box[3:]


def fill_frame(message, scene, frame, serialise):
    """`serialise` turns an array into the bytes of a `MatrixFloat` or `MatrixInt32`."""

    def pack(array):
        return zlib.compress(serialise(array), 1)

    message.context.name, message.timestamp_micros = scene.name, frame.timestamp_us
    message.pose.transform.extend(frame.pose.ravel())
    for name, laser in reversed(scene.lasers.items()):
        calibration = message.context.laser_calibrations.add(name=name)
        calibration.extrinsic.transform.extend(laser.extrinsic.ravel())
        calibration.beam_inclination_min, calibration.beam_inclination_max = laser.limits
        if laser.listed:
            calibration.beam_inclinations.extend(laser.inclinations)
    for name, images in frame.returns.items():
        laser = message.lasers.add(name=name)
        for number, target in enumerate((laser.ri_return1, laser.ri_return2)):
            target.range_image_compressed = pack(images[number])
            if name == 1 and frame.segmentation:
                target.segmentation_label_compressed = pack(frame.segmentation[number])
        if name == 1:
            laser.ri_return1.range_image_pose_compressed = pack(frame.pixel_poses)
    for name, (intrinsic, extrinsic) in scene.cameras.items():
        calibration = message.context.camera_calibrations.add(name=name, intrinsic=intrinsic)
        calibration.width, calibration.height = IMAGE_SIZE
        calibration.extrinsic.transform.extend(extrinsic.ravel())
        jpeg, pose = frame.images[name]
        message.images.add(name=name, image=jpeg).pose.transform.extend(pose.ravel())
    for label in frame.labels:
        _fill_label(message.laser_labels.add(id=label.id), label.type, label.box)
    return message


def fill_objects(message, scenes):
    for scene in scenes:
        for frame in scene.frames:
            for kind, box, score in detect(frame):
                item = message.objects.add(context_name=scene.name, frame_timestamp_micros=frame.timestamp_us)
                item.score = score
                _fill_label(item.object, kind, box)
    return message
