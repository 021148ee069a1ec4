"""Stock pipelines, each with the keywords of one call. SD3 is the zoo's, and the rest are tiny and random."""

import diffusers
import torch
import zoo

FLUX = {"use_dynamic_shifting": True, "shift": 3.0}
WAN = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}


def _picture(name, channels, side):
    keywords = {"image": torch.rand(1, channels, side, side), "strength": 0.6} if "Img2Img" in name else {}
    if "Inpaint" in name:
        mask = torch.arange(side).expand(1, 1, side, side) < side / 2
        keywords = {"image": torch.rand(1, channels, side, side), "strength": 0.8, "mask_image": mask.float()}
    return keywords


def stable_diffusion(name, scheduler):
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8,),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    pipe = getattr(diffusers, name)(vae, None, None, unet, scheduler, None, None, requires_safety_checker=False)
    prompts = {"prompt_embeds": torch.randn(1, 3, 8), "negative_prompt_embeds": torch.zeros(1, 3, 8)}
    return pipe, prompts | _picture(name, 3, 8)


def sd3(name, scheduler):
    parts = zoo.flow_transformer().pipe.components | {"scheduler": scheduler}
    torch.manual_seed(0)
    if "Inpaint" in name:  # which insists on 16 channels
        wider = {"transformer": {"in_channels": 16, "out_channels": 16}, "vae": {"latent_channels": 16}}
        parts |= {key: type(parts[key]).from_config(dict(parts[key].config) | each) for key, each in wider.items()}
    pipe = getattr(diffusers, name)(**parts)
    side = 8 * pipe.vae_scale_factor
    pipe.vae.register_to_config(shift_factor=0.0)
    keywords = zoo.prompts(torch.tensor([7])) | {"guidance_scale": 3.0, "height": side, "width": side}
    return pipe, keywords | _picture(name, 1, side)


def flux(name, scheduler):
    torch.manual_seed(0)
    widths = {"attention_head_dim": 8, "num_attention_heads": 1, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, axes_dims_rope=(2, 2, 4), **widths
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), latent_channels=1, norm_num_groups=1, shift_factor=0.1)
    pipe = getattr(diffusers, name)(scheduler, vae, None, None, None, None, transformer)
    prompts = {"prompt_embeds": torch.randn(1, 3, 8), "pooled_prompt_embeds": torch.randn(1, 8)}
    return pipe, prompts | {"height": 16, "width": 16} | _picture(name, 3, 16)


def wan(name, scheduler):
    torch.manual_seed(0)
    widths = {"attention_head_dim": 12, "num_attention_heads": 1, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8}
    transformer = diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=1, **widths)
    vae = diffusers.AutoencoderKLWan(base_dim=2, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    pipe = diffusers.WanPipeline(None, None, vae, scheduler, transformer)
    prompts = {"prompt_embeds": torch.randn(1, 3, 8), "negative_prompt_embeds": torch.zeros(1, 3, 8)}
    return pipe, prompts | {"height": 32, "width": 48, "num_frames": 5, "guidance_scale": 3.0}


def built(name, scheduler):
    """A function from a scheduler and a step count to latents, the pipeline, and the keywords of that call."""
    builders = {"StableDiffusion3": sd3, "StableDiffusion": stable_diffusion, "Flux": flux, "Wan": wan}
    pipe, keywords = next(each for key, each in builders.items() if name.startswith(key))(name, scheduler)
    pipe.set_progress_bar_config(disable=True)

    def run(scheduler, steps, **changes):
        pipe.scheduler, generator = scheduler, torch.Generator().manual_seed(0)
        return pipe(**keywords | changes, num_inference_steps=steps, generator=generator, output_type="latent")[0]

    return run, pipe, keywords
