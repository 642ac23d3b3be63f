"""Writers for NRRD and MetaImage test files, using ITK."""

import numpy as np
import SimpleITK


def write_itk(path, array, affine, *, compressed=False, **metadata):
    """A fourth axis of `array` holds each voxel's components."""
    image = SimpleITK.GetImageFromArray(array.swapaxes(0, 2), isVector=array.ndim == 4)
    lps = affine[:3] * [[-1], [-1], [1]]
    spacing = np.linalg.norm(lps[:, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((lps[:, :3] / spacing).ravel().tolist())
    image.SetOrigin(lps[:, 3].tolist())
    for name, value in metadata.items():
        image.SetMetaData(name, value)
    SimpleITK.WriteImage(image, str(path), compressed)
    return path


def edit_header(path, old, new):
    content = path.read_bytes()
    assert old.encode() in content
    path.write_bytes(content.replace(old.encode(), new.encode(), 1))
    return path
