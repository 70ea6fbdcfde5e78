"""Chooses the model that answers for a device, among a user's own models and the shipped ones."""

from collections.abc import Mapping
from dataclasses import replace

from tpugraphs.assumptions.fits import fit_assumptions
from tpugraphs.assumptions.table import fitted_parameters
from tpugraphs.hardware.devices import Device, known_devices
from tpugraphs.timing.model.device_model import DeviceModel
from tpugraphs.timing.model.gpu_features import generation_of


def model_for(device: Device, *sources: Mapping[str, DeviceModel]) -> DeviceModel:
    """Returns the device's model from the first source that has one.

    If none has, the last source's model of the whole platform answers, since the shipped models
    come last and have learned from the most devices.
    """
    device_models = [models[device.name] for models in sources if device.name in models]
    platform_models = [models[device.platform] for models in sources if device.platform in models]
    if device_models and platform_models:
        return _with_lessons_of_steps(device_models[0], platform_models[-1])
    if device_models:
        return device_models[0]
    if platform_models:
        return _as_its_generation(platform_models[-1], device, sources[-1])
    return DeviceModel.untrained(device.platform)


def _with_lessons_of_steps(model: DeviceModel, of_platform: DeviceModel) -> DeviceModel:
    """A model that has seen only kernels borrows what whole steps have taught its platform.

    Where calls are timed on the host, the model's own factors for a call do that job.
    """
    if model.steps or fit_assumptions(model.platform).times_calls_on_the_host:
        return model
    names = fitted_parameters(model.platform, "steps")
    values = {name: getattr(of_platform.assumptions, name) for name in names}
    return replace(model, steps=of_platform.steps, assumptions=replace(model.assumptions, **values))


def _as_its_generation(
    model: DeviceModel, device: Device, measured: Mapping[str, DeviceModel]
) -> DeviceModel:
    """An unmeasured GPU slows down within a step as much as a measured one of its generation."""
    generation = generation_of(device)
    if not model.steps or not generation:
        return model
    for name, other in known_devices().items():
        steps = measured[name].steps if name in measured else None
        if steps and generation_of(other) == generation:
            return replace(model, steps=model.steps._replace(sustained=steps.sustained))
    return replace(model, steps=model.steps._replace(sustained=1))
