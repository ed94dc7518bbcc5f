"""The paper's point networks, equation by equation, on tensors under the authors' names."""

import torch
import torch.nn.functional as F


class Plain:
    def __init__(self, tensors, training=False):
        self.tensors, self.training = tensors, training

    def linear(self, name, x):
        return F.linear(x, self.tensors[f"{name}.weight"].flatten(1), self.tensors.get(f"{name}.bias"))

    def affine(self, name):
        return self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"]

    def batch_norm(self, name, x):
        statistics = self.tensors[f"{name}.running_mean"], self.tensors[f"{name}.running_var"]
        return F.batch_norm(x.flatten(0, -2), *statistics, *self.affine(name), self.training).view_as(x)

    def layer_norm(self, name, x):
        return F.layer_norm(x, x.shape[-1:], *self.affine(name))

    def residual(self, name, x, groups):
        def stage(linear, norm, rows):
            return F.group_norm(self.linear(f"{name}.{linear}", rows), groups, *self.affine(f"{name}.{norm}"))

        rows = x.flatten(0, -2)
        projects = f"{name}.transform.0.weight" in self.tensors
        shortcut = stage("transform.0", "transform.1", rows) if projects else rows
        out = F.relu(stage("linear2", "norm2", F.relu(stage("linear1", "norm1", rows))) + shortcut)
        return out.unflatten(0, x.shape[:-1])

    def position(self, name, xyz):
        return self.linear(f"{name}.2", F.relu(self.linear(f"{name}.0", xyz)))

    def unit(self, name, base, q, k, v):
        q, k, v = (
            self.linear(f"{name}.{n}_proj", x).unflatten(-1, (2, -1))
            for n, x in zip("qkv", (q, k, v), strict=True)
        )
        q, k = F.elu(q) + 1, F.elu(k) + 1
        summary = torch.einsum("bjhd,bjhe->bhde", k, v)
        total = torch.einsum("bihd,bhd->bih", q, k.sum(1)) + 1e-6
        attended = (torch.einsum("bihd,bhde->bihe", q, summary) / total[..., None]).flatten(2)
        message = self.layer_norm(f"{name}.norm1", self.linear(f"{name}.merge", attended))
        hidden = F.relu(self.linear(f"{name}.mlp.0", torch.cat([base, message], -1)))
        return self.layer_norm(f"{name}.norm2", self.linear(f"{name}.mlp.2", hidden))

    @staticmethod
    def neighbours(centres, points, k):
        index = (
            torch.cdist(
                centres,
                points,
                compute_mode="donot_use_mm_for_euclid_dist"
                if points.shape[-1] == 3
                else "use_mm_for_euclid_dist",
            )
            .topk(k, largest=False)
            .indices
        )
        return torch.arange(len(points), device=points.device)[:, None, None], index

    def point_transformer(self, xyz):
        places, levels = [xyz], [xyz]
        for depth, k in enumerate((32, 48, 48)):
            name, points, count = f"backbone.SA_modules.{depth}", places[-1], xyz.shape[1] >> depth
            centres = points[:, :count]
            near = self.neighbours(centres, points, k)
            edges = points[near] - centres[:, :, None]
            if depth:
                own = levels[-1][:, :count, None].expand(-1, -1, k, -1)
                edges = torch.cat([edges, own, levels[-1][near] - own], -1)
            for layer in range(3):
                edges = self.linear(f"{name}.mlp_convs.{layer}", edges)
                edges = F.relu(self.batch_norm(f"{name}.mlp_bns.{layer}", edges))
            pooled = edges.max(2).values
            placed = pooled + self.position(f"{name}.self_attention.pos_mlp", centres)
            levels.append(pooled + self.unit(f"{name}.self_attention", pooled, placed, placed, placed))
            places.append(centres)
        up = levels[3]
        for depth in (2, 1, 0):
            name = f"backbone.FP_modules.{depth}.interpolation"
            placed = up + self.position(f"{name}.pos_mlp2", places[depth + 1])
            up = self.unit(name, levels[depth], levels[depth], up, placed)
        return self.linear("backbone.cov_final", up)

    def neck(self, x):
        return self.linear(
            "downsample.2", self.residual("downsample.1", self.residual("downsample.0", x, 64), 16)
        )

    def align(self, name, x):
        hidden = x
        for number, layer in enumerate(("conv1", "conv2", "conv3", "fc1", "fc2"), 1):
            hidden = F.relu(self.batch_norm(f"{name}.bn{number}", self.linear(f"{name}.{layer}", hidden)))
            hidden = hidden.max(1).values if number == 3 else hidden
        size = x.shape[-1]
        return x @ (self.linear(f"{name}.fc3", hidden).view(-1, size, size) + torch.eye(size))

    def pointnet(self, xyz):
        def layer(number, x):
            return self.batch_norm(f"backbone.feat.bn{number}", self.linear(f"backbone.feat.conv{number}", x))

        hidden = self.align("backbone.feat.fstn", F.relu(layer(1, self.align("backbone.feat.stn", xyz))))
        return self.neck(layer(3, F.relu(layer(2, hidden))))

    def dgcnn(self, xyz):
        def layer(number, x):
            name = f"backbone.conv{number}"
            return F.leaky_relu(self.batch_norm(f"{name}.1", self.linear(f"{name}.0", x)), 0.2)

        outputs = [xyz]
        for number in range(1, 5):
            x = outputs[-1]
            own = x[:, :, None].expand(-1, -1, 20, -1)
            outputs.append(
                layer(number, torch.cat([x[self.neighbours(x, x, 20)] - own, own], -1)).max(2).values
            )
        return self.neck(layer(5, torch.cat(outputs[1:], -1)))

    def rtmm(self, a, a_xyz, b, b_xyz, groups=8):
        for name in ("cross_stage1", "cross_stage2"):
            a, b = (
                a + self.unit(name, a, a, b, b + self.position(f"{name}.pos_mlp", b_xyz)),
                b + self.unit(name, b, b, a, a + self.position(f"{name}.pos_mlp", a_xyz)),
            )
        both = torch.cat([a, b], 1)
        pooled = torch.cat([both.max(1).values, both.mean(1)], 1)
        return self.linear("match_head.1", self.residual("match_head.0", pooled, groups)).squeeze(1)


def stored_tensors(network):
    """A network's own tensors, sharing their memory and gradients, under the authors' names."""
    from reid_lightning.models.released import stored_name

    tensors = network.state_dict(keep_vars=True)
    return {stored_name(name): tensor for name, tensor in tensors.items() if name != "calibration"}
