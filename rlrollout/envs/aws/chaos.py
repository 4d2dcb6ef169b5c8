"""Silently undoes something that the agent made."""

from rlrollout.envs.aws.containment import ACCOUNT, ENDPOINT, REGION
from rlrollout.envs.aws.records import Call
from rlrollout.types import Json

CHANCE_BY_TIER = {"intermediate": 0.1, "advanced": 0.2, "expert": 0.3, "drift": 0.3}

# An operation's opposite, and the parameters that it takes over.
_OPPOSITES = {
    "AddUserToGroup": ("RemoveUserFromGroup", "GroupName UserName"),
    "AttachGroupPolicy": ("DetachGroupPolicy", "GroupName PolicyArn"),
    "AttachRolePolicy": ("DetachRolePolicy", "RoleName PolicyArn"),
    "AttachUserPolicy": ("DetachUserPolicy", "UserName PolicyArn"),
    "CreateBucket": ("DeleteBucket", "Bucket"),
    "CreateEventBus": ("DeleteEventBus", "Name"),
    "CreateGroup": ("DeleteGroup", "GroupName"),
    "CreateLogGroup": ("DeleteLogGroup", "logGroupName"),
    "CreateLogStream": ("DeleteLogStream", "logGroupName logStreamName"),
    "CreateRepository": ("DeleteRepository", "repositoryName"),
    "CreateRole": ("DeleteRole", "RoleName"),
    "CreateStream": ("DeleteStream", "StreamName"),
    "CreateTable": ("DeleteTable", "TableName"),
    "CreateUser": ("DeleteUser", "UserName"),
    "EnableRule": ("DisableRule", "Name"),
    "PutBucketTagging": ("DeleteBucketTagging", "Bucket"),
    "PutObject": ("DeleteObject", "Bucket Key"),
    "PutParameter": ("DeleteParameter", "Name"),
    "PutPublicAccessBlock": ("DeletePublicAccessBlock", "Bucket"),
    "PutRetentionPolicy": ("DeleteRetentionPolicy", "logGroupName"),
    "PutRule": ("DeleteRule", "Name"),
}


def opposite(call: Call) -> Call | None:
    given: Json = call.parameters
    match call.operation:
        case "CreateQueue":
            return Call("sqs", "DeleteQueue", {"QueueUrl": f"http://{ENDPOINT}/{ACCOUNT}/{given['QueueName']}"})
        case "CreateTopic":
            return Call("sns", "DeleteTopic", {"TopicArn": f"arn:aws:sns:{REGION}:{ACCOUNT}:{given['Name']}"})
        case operation if operation in _OPPOSITES:
            undoing, keys = _OPPOSITES[operation]
            return Call(call.service, undoing, {key: given[key] for key in keys.split()})
    return None
