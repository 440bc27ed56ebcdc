"""The acceptance test of a server or cluster: `trainmark accept`.

    request      checks what the user asked for
    procedure    decides which jobs to run next, and knows nothing of how they reach a node
    rounds       saves each round of jobs for a requeue, and shows the progress
    coordinator  runs on the first node, and hands the jobs to the agents
    agent        runs on every node, and starts the ranks of its part in each job
    messages     is all that passes between the coordinator and the agents
    measuring    does one job on one rank
    evidence     holds the jobs' results, and the terms that they are held to
    checks/      turns the evidence into results; start there to add a check
    verdict      draws the verdict and the suspects from those results
    tables       puts an acceptance into sentences and tables
    report       writes the page and the other files

Only coordinator, agent, messages and measuring import torch.
"""
