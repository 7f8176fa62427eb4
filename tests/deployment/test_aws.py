"""cluster/aws.yaml and its instance profiles, against moto on loopback."""

import json
from pathlib import Path

import pytest
from ruamel.yaml import YAML

CLUSTER_DIRECTORY = Path(__file__).parents[2] / "cluster"


@pytest.fixture
def aws(tmp_path, monkeypatch):
    """Point every AWS client at a moto server, with made-up credentials."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name, value in {
        "HOME": str(tmp_path),
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "*",
    }.items():
        monkeypatch.setenv(name, value)
    yield
    server.stop()


@pytest.mark.slow
def test_cluster_file_passes_the_bootstrap_with_the_templates_profiles(aws):
    import boto3
    from ray.autoscaler._private.aws.config import bootstrap_aws
    from ray.autoscaler._private.util import prepare_config, validate_config

    boto3.client("cloudformation").create_stack(
        StackName="dinex",
        TemplateBody=(CLUSTER_DIRECTORY / "aws-iam.yaml").read_text(),
        Parameters=[{"ParameterKey": "Bucket", "ParameterValue": "my-bucket"}],
        Capabilities=["CAPABILITY_NAMED_IAM"],
    )
    config = prepare_config(YAML(typ="safe", pure=True).load(CLUSTER_DIRECTORY / "aws.yaml"))
    validate_config(config)
    iam, roles = boto3.client("iam"), {}
    for name, node_type in bootstrap_aws(config)["available_node_types"].items():
        node = node_type["node_config"]
        assert node["SubnetIds"] and node["SecurityGroupIds"] and node["KeyName"]
        assert "nvidia-driver" in node["ImageId"]
        profile = iam.get_instance_profile(InstanceProfileName=node["IamInstanceProfile"]["Name"])
        (roles[name],) = profile["InstanceProfile"]["Roles"]
    policy = iam.get_role_policy(RoleName=roles["head"]["RoleName"], PolicyName="autoscaler")
    assert "iam:PassRole" in json.dumps(policy["PolicyDocument"])
    # Ray would create this role, which has every bucket, for a head without a profile.
    assert not any("ray-autoscaler" in role["RoleName"] for role in iam.list_roles()["Roles"])
