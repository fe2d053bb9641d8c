"""Stands in for the kubelet: runs a pod, as the API server describes it, in a Docker container."""

import base64
import io
import re
import tarfile

from docker.types import Mount

from tests.containers.project import NO_OUTSIDE_DNS


class Pod:
    def __init__(self, pod, objects, engine, image, network):
        self._pod, self._objects, self._engine = pod, objects, engine
        spec = pod["spec"]
        (self._spec,) = spec["containers"]
        variables = {entry["name"]: self._value(entry["valueFrom"]) for entry in self._spec["env"]}
        command = [
            re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], word)
            for word in self._spec["command"]
        ]
        alias = f"{spec['hostname']}.{spec['subdomain']}"
        self.container = engine.containers.create(
            image,
            command,
            environment=variables,
            user="{runAsUser}:{runAsGroup}".format(**spec["securityContext"]),
            read_only=self._spec["securityContext"]["readOnlyRootFilesystem"],
            cap_drop=self._spec["securityContext"]["capabilities"]["drop"],
            mem_limit=self._spec["resources"]["limits"]["memory"].removesuffix("i"),
            mounts=[Mount(mount["mountPath"], None) for mount in self._spec["volumeMounts"]],
            dns=NO_OUTSIDE_DNS,
            network=network.name,
            networking_config={network.name: engine.api.create_endpoint_config(aliases=[alias])},
        )

    def start(self):
        paths = {mount["name"]: mount["mountPath"] for mount in self._spec["volumeMounts"]}
        for volume in self._pod["spec"]["volumes"]:
            if "projected" in volume:
                self.container.put_archive(paths[volume["name"]], self._pack(volume["projected"]))
        self.container.start()

    def passes(self, probe, *options):
        command = [*self._spec[probe]["exec"]["command"], *options]
        return self.container.exec_run(command).exit_code == 0

    def close(self):
        self.container.remove(force=True, v=True)

    def _value(self, source):
        if "fieldRef" in source:
            label = re.fullmatch(r"metadata\.labels\['(.*)'\]", source["fieldRef"]["fieldPath"])[1]
            return self._pod["metadata"]["labels"][label]
        kind, resource = source["resourceFieldRef"]["resource"].split(".")
        return self._spec["resources"][kind][resource]

    def _pack(self, projected):
        """The volume's files, which belong to root and to the pod's `fsGroup`."""
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for source in projected["sources"]:
                for path, content in self._files(source).items():
                    entry = tarfile.TarInfo(path)
                    entry.size, entry.mode = len(content), projected["defaultMode"]
                    entry.gid = self._pod["spec"]["securityContext"]["fsGroup"]
                    archive.addfile(entry, io.BytesIO(content))
        return packed.getvalue()

    def _files(self, source):
        if "configMap" in source:
            data = self._data("ConfigMap", source["configMap"]["name"])
            return {name: text.encode() for name, text in data.items()}
        data = self._data("Secret", source["secret"]["name"])
        return {it["path"]: base64.b64decode(data[it["key"]]) for it in source["secret"]["items"]}

    def _data(self, kind, name):
        return next(it["data"] for it in self._objects[kind] if it["metadata"]["name"] == name)
