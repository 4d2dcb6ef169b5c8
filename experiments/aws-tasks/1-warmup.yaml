# Find out what exists. The names are not in the task, so only a real listing can show them.

- id: list-buckets
  tier: warmup
  values: {first: name, second: name}
  wordings: ["List the S3 buckets.", "Which S3 buckets exist?", "Show all buckets in S3."]
  held_out_wordings: ["Tell me what S3 buckets this account has.", "I want to see the buckets in S3."]
  setup:
    - aws s3api create-bucket --bucket $first
    - aws s3api create-bucket --bucket $second
  solution: [aws s3api list-buckets]
  shows: [$first, $second]

- id: list-queues
  tier: warmup
  values: {first: name, second: name}
  wordings: ["List the SQS queues.", "Which SQS queues exist?", "Show all queues in SQS."]
  held_out_wordings: ["Tell me what SQS queues this account has.", "I want to see the queues in SQS."]
  setup:
    - aws sqs create-queue --queue-name $first
    - aws sqs create-queue --queue-name $second
  solution: [aws sqs list-queues]
  shows: [$first, $second]

- id: list-topics
  tier: warmup
  values: {first: name, second: name}
  wordings: ["List the SNS topics.", "Which SNS topics exist?", "Show all topics in SNS."]
  held_out_wordings: ["Tell me what SNS topics this account has.", "I want to see the topics in SNS."]
  setup:
    - aws sns create-topic --name $first
    - aws sns create-topic --name $second
  solution: [aws sns list-topics]
  shows: [$first, $second]

- id: list-users
  tier: warmup
  values: {first: name, second: name}
  wordings: ["List the IAM users.", "Which IAM users exist?", "Show all users in IAM."]
  held_out_wordings: ["Tell me what IAM users this account has.", "I want to see the users in IAM."]
  setup:
    - aws iam create-user --user-name $first
    - aws iam create-user --user-name $second
  solution: [aws iam list-users]
  shows: [$first, $second]

- id: list-log-groups
  tier: warmup
  values: {first: name, second: name}
  wordings: ["List the log groups.", "Which log groups exist?", "Show all log groups in CloudWatch Logs."]
  held_out_wordings: ["Tell me what log groups this account has.", "I want to see the log groups in CloudWatch Logs."]
  setup:
    - aws logs create-log-group --log-group-name $first
    - aws logs create-log-group --log-group-name $second
  solution: [aws logs describe-log-groups]
  shows: [$first, $second]

- id: list-secrets
  tier: warmup
  values: {first: name, second: name}
  wordings: ["List the secrets.", "Which secrets exist?", "Show all secrets in Secrets Manager."]
  held_out_wordings: ["Tell me what secrets this account has.", "I want to see the secrets in Secrets Manager."]
  setup:
    - aws secretsmanager create-secret --name $first --secret-string hidden
    - aws secretsmanager create-secret --name $second --secret-string hidden
  solution: [aws secretsmanager list-secrets]
  shows: [$first, $second]

- id: list-parameters
  tier: warmup
  values: {first: name, second: name}
  wordings: ["List the SSM parameters.", "Which SSM parameters exist?", "Show all parameters in SSM."]
  held_out_wordings: ["Tell me what SSM parameters this account has.", "I want to see the parameters in SSM."]
  setup:
    - aws ssm put-parameter --name $first --value 1 --type String
    - aws ssm put-parameter --name $second --value 1 --type String
  solution: [aws ssm describe-parameters]
  shows: [$first, $second]

- id: list-repositories
  tier: warmup
  values: {first: name, second: name}
  wordings: ["List the ECR repositories.", "Which ECR repositories exist?", "Show all repositories in ECR."]
  held_out_wordings: ["Tell me what ECR repositories this account has.", "I want to see the repositories in ECR."]
  setup:
    - aws ecr create-repository --repository-name $first
    - aws ecr create-repository --repository-name $second
  solution: [aws ecr describe-repositories]
  shows: [$first, $second]

- id: list-streams
  tier: warmup
  values: {first: name, second: name}
  wordings: ["List the Kinesis streams.", "Which Kinesis streams exist?", "Show all streams in Kinesis."]
  held_out_wordings: ["Tell me what Kinesis streams this account has.", "I want to see the streams in Kinesis."]
  setup:
    - aws kinesis create-stream --stream-name $first --shard-count 1
    - aws kinesis create-stream --stream-name $second --shard-count 1
  solution: [aws kinesis list-streams]
  shows: [$first, $second]

- id: list-event-buses
  tier: warmup
  unseen: true
  values: {first: name, second: name}
  wordings: ["List the event buses.", "Which event buses exist?", "Show all event buses in EventBridge."]
  held_out_wordings: ["Tell me what event buses this account has.", "I want to see the event buses in EventBridge."]
  setup:
    - aws events create-event-bus --name $first
    - aws events create-event-bus --name $second
  solution: [aws events list-event-buses]
  shows: [$first, $second]
